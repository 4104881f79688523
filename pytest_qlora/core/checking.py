"""What makes a function a check, and a check for conditions of one's own."""

import functools
import inspect
import math
from collections.abc import Callable, Sequence
from typing import Any, ParamSpec, Self

from pydantic import PrivateAttr

from pytest_qlora.core.errors import BadInput
from pytest_qlora.core.frozen import Frozen
from pytest_qlora.core.verdict import Verdict, Violation, announce

P = ParamSpec("P")


def check(function: Callable[P, Verdict]) -> Callable[P, Verdict]:
    """Notes the check's name, evidence (its first argument) and limits (the rest) on the verdict, for the receipt.

    Where the evidence comes in rounds, the check is made again on each, until one decides it.
    """
    signature = inspect.signature(function)

    @functools.wraps(function)
    def recorded(*args: P.args, **kwargs: P.kwargs) -> Verdict:
        bound = signature.bind(*args, **kwargs)
        (first, evidence), *limits = bound.arguments.items()
        for name, limit in limits:
            if isinstance(limit, float) and not math.isfinite(limit):
                raise BadInput(f"{function.__name__}: {name} must be a finite number, not {limit}")
        verdict = function(*args, **kwargs)
        while _is_open(verdict, evidence) and (more := evidence.with_more_rows(verdict.undecided)):
            bound.arguments[first] = evidence = more
            verdict = function(*bound.args, **bound.kwargs)
        verdict.check, verdict.evidence, verdict.limits = function.__name__, evidence, dict(limits)
        announce(verdict)
        return verdict

    return recorded


def _is_open(verdict: Verdict, evidence: object) -> bool:
    return not verdict.violations and bool(
        verdict.undecided or (isinstance(evidence, Growing) and evidence.is_a_glance)
    )


def refuse_negative(**limits: float) -> None:
    for name, limit in limits.items():
        if limit < 0:
            raise BadInput(f"{name} is a size and cannot be negative, but is {limit}")


class Growing(Frozen):
    """A check that cannot decide yet asks this for more rows. Evidence from a receipt has none to give."""

    _next_round: Callable[[Sequence[str]], Any] | None = PrivateAttr(None)
    _is_a_glance: bool = PrivateAttr(False)

    def continued_by(self, next_round: Callable[[Sequence[str]], Self] | None) -> Self:
        """The same evidence. `next_round` takes the names of the undecided cohorts, and measures more of their rows."""
        copy = self.model_copy()
        copy._next_round = next_round
        return copy

    def as_a_glance(self, usual: Callable[[], Self]) -> Self:
        """A few of a control's rows. They can show a violation, and anything else is left to the `usual` evidence."""
        copy = self.continued_by(lambda _: usual())
        copy._is_a_glance = True
        return copy

    @property
    def is_a_glance(self) -> bool:
        return self._is_a_glance

    def with_more_rows(self, cohorts: Sequence[str]) -> Self | None:
        return self._next_round(cohorts) if self._next_round else None


@check
def that(evidence: object, *, holds: bool, code: str, claim: str) -> Verdict:
    """Gives a condition a violation code that a control can name, and puts `evidence` in the receipt."""
    return Verdict(claim, [] if holds else [Violation(code=code, message=f"not true: {claim}")])
