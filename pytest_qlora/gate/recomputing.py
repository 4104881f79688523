"""Storing verdicts as the receipt's judgements, and recomputing verdicts from stored evidence."""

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
        # A cohort counts as judged only on the candidate's own scores, and not on a merged model's.
        cohort=verdict.evidence.name if type(verdict.evidence) is CohortScores else None,
        status=verdict.status,
        summary=verdict.summary,
        violations=verdict.violations,
        doubt=verdict.doubt,
        warnings=verdict.warnings,
        details=verdict.details,
        figures=plain(verdict.figures),
    )


def recompute(check: str, limits: dict[str, Any], evidence: Evidence) -> Verdict | None:
    """Run a built-in check on stored evidence. Return None for any other check. Bad evidence may raise anything."""
    function, reader = built_in(check), evidence_type(check, evidence.kind)
    if function is None or reader is None:
        return None
    hints = _hints(function)
    arguments = {
        name: TypeAdapter(hints[name]).validate_python(limit) if isinstance(limit, list | dict) else limit
        for name, limit in limits.items()
    }
    with watching_verdicts():  # This keeps the verdict out of the list of any contract that is running.
        return function(reader.validate_python(evidence.data), **arguments)


def built_in(name: str) -> Callable[..., Verdict] | None:
    """Return the built-in check of that name, or None if there is none."""
    from pytest_qlora import checks  # This loads scipy, which most commands do not need.

    function = None if name.startswith("_") else getattr(checks, name, None)
    return function if inspect.isfunction(function) and hasattr(function, "__wrapped__") else None


@functools.cache
def evidence_type(check: str, kind: str) -> TypeAdapter[Any] | None:
    """Return the parser for a built-in check's evidence, or None for a user's own check or evidence."""
    if (function := built_in(check)) is None:
        return None
    annotation = _hints(function).get(next(iter(inspect.signature(function).parameters)))
    found = next((found for name, found in _kinds(annotation) if name == kind), None)
    return TypeAdapter(found) if found else None


def codes(judgement: Judgement | Verdict) -> list[str]:
    """List the codes of a verdict's violations and doubt, sorted."""
    return sorted(found.code for found in (*judgement.violations, judgement.doubt) if found)


def same_figures(first: Any, second: Any) -> bool:
    """Whether figures are equal apart from their last digits, which vary with the processor and scipy's version."""
    if isinstance(first, dict) and isinstance(second, dict):
        return first.keys() == second.keys() and all(same_figures(first[key], second[key]) for key in first)
    if isinstance(first, list) and isinstance(second, list):
        return len(first) == len(second) and all(map(same_figures, first, second))
    if {type(first), type(second)} in ({float}, {float, int}):
        return math.isclose(first, second, rel_tol=1e-6, abs_tol=1e-6)
    return bool(first == second)


def _hints(function: Callable[..., Verdict]) -> dict[str, Any]:
    return get_type_hints(inspect.unwrap(function))


def _kinds(annotation: Any) -> Iterator[tuple[str, Any]]:
    """Yield each of our classes that satisfies the annotation, with the name that a receipt gives it."""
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
