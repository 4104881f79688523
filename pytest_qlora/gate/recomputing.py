"""Between verdicts and the receipt's judgements, in both directions."""

import functools
import inspect
import math
from collections.abc import Callable, Iterator
from typing import Any, get_args, get_origin, get_type_hints

from pydantic import TypeAdapter

from pytest_qlora.core.frozen import plain
from pytest_qlora.core.verdict import Verdict, watching_verdicts
from pytest_qlora.gate.decision import Judgement
from pytest_qlora.gate.receipt import Evidence
from pytest_qlora.subjects.quality.evidence import CohortScores


def evidence_of(evidence: object) -> Evidence:
    predicted = getattr(evidence, "source", None) == "predicted"
    return Evidence(kind=type(evidence).__name__, source="predicted" if predicted else "measured", data=plain(evidence))


def judgement_of(verdict: Verdict, evidence: str) -> Judgement:
    return Judgement(
        check=verdict.check,
        limits=plain(verdict.limits),
        evidence=evidence,
        # Only the candidate's own scores count as its cohort having been judged, not those of a merged model.
        cohort=verdict.evidence.name if type(verdict.evidence) is CohortScores else None,
        status=verdict.status,
        summary=verdict.summary,
        violations=verdict.violations,
        doubt=verdict.doubt,
        warnings=verdict.warnings,
        details=verdict.details,
        figures=plain(verdict.figures),
    )


def built_in(name: str) -> Callable[..., Verdict] | None:
    from pytest_qlora import checks  # It loads scipy, which most commands do without.

    function = None if name.startswith("_") else getattr(checks, name, None)
    return function if inspect.isfunction(function) and hasattr(function, "__wrapped__") else None


@functools.cache
def evidence_type(check: str, kind: str) -> TypeAdapter[Any] | None:
    """How to read a built-in check's evidence. None for a user's own check or evidence, which is only attested."""
    if (function := built_in(check)) is None:
        return None
    annotation = _hints(function).get(next(iter(inspect.signature(function).parameters)))
    found = next((found for name, found in _kinds(annotation) if name == kind), None)
    return TypeAdapter(found) if found else None


def _hints(function: Callable[..., Verdict]) -> dict[str, Any]:
    return get_type_hints(inspect.unwrap(function))


def _kinds(annotation: Any) -> Iterator[tuple[str, Any]]:
    """Our own classes that satisfy the annotation, by the name that a receipt gives each."""
    origin = get_origin(annotation)
    if isinstance(origin, type) and origin.__name__ != "UnionType":
        yield from ((kind.__name__, annotation) for kind in (list, tuple, dict) if issubclass(kind, origin))
    elif origin is not None:
        for member in get_args(annotation):
            yield from _kinds(member)
    elif isinstance(annotation, type) and annotation.__module__.startswith("pytest_qlora."):
        yield annotation.__name__, annotation
        subclasses: list[type] = annotation.__subclasses__()
        for subclass in subclasses:
            yield from _kinds(subclass)


def recompute(check: str, limits: dict[str, Any], evidence: Evidence) -> Verdict | None:
    """The verdict of a built-in check on recorded evidence; None if it is not one. Bad evidence raises anything."""
    function, reader = built_in(check), evidence_type(check, evidence.kind)
    if function is None or reader is None:
        return None
    hints = _hints(function)
    arguments = {
        name: TypeAdapter(hints[name]).validate_python(limit) if isinstance(limit, list | dict) else limit
        for name, limit in limits.items()
    }
    with watching_verdicts():  # This is not one of a running contract's verdicts.
        return function(reader.validate_python(evidence.data), **arguments)


def codes(judgement: Judgement | Verdict) -> list[str]:
    return sorted(found.code for found in (*judgement.violations, judgement.doubt) if found)


def same_figures(first: Any, second: Any) -> bool:
    """Equal, but for the last digits, which vary with the processor and with scipy's version."""
    if isinstance(first, dict) and isinstance(second, dict):
        return first.keys() == second.keys() and all(same_figures(first[key], second[key]) for key in first)
    if isinstance(first, list) and isinstance(second, list):
        return len(first) == len(second) and all(map(same_figures, first, second))
    if {type(first), type(second)} in ({float}, {float, int}):
        return math.isclose(first, second, rel_tol=1e-6, abs_tol=1e-6)
    return bool(first == second)
