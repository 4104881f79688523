"""The `@check` decorator, evidence that grows in rounds, and `that`, the check for a user's own condition."""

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


class Growing(Frozen):
    """Evidence that can measure more rows when a check cannot decide yet. Evidence read from a receipt cannot."""

    _next_round: Callable[[Sequence[str]], Any] | None = PrivateAttr(None)
    _is_a_glance: bool = PrivateAttr(False)

    def continued_by(self, next_round: Callable[[Sequence[str]], Self] | None) -> Self:
        """Return a copy that can grow. `next_round` takes the undecided cohorts' names and measures more rows."""
        copy = self.model_copy()
        copy._next_round = next_round
        return copy

    def as_a_glance(self, usual: Callable[[], Self]) -> Self:
        """Return a copy that is marked as a glance: a quick look at a few of a control's rows.

        A glance is enough to show a violation. If it shows none, the check judges the evidence from `usual` instead.
        """
        copy = self.continued_by(lambda _: usual())
        copy._is_a_glance = True
        return copy

    @property
    def is_a_glance(self) -> bool:
        return self._is_a_glance

    def with_more_rows(self, cohorts: Sequence[str]) -> Self | None:
        """Measure the next round for these cohorts. Return None if there is no further round."""
        return self._next_round(cohorts) if self._next_round else None


def check(function: Callable[P, Verdict]) -> Callable[P, Verdict]:
    """Record the check's name, evidence (the first argument) and limits (the rest) on its verdict, for the receipt.

    If the evidence comes in rounds, the check runs again after each round until the verdict is decided.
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
        while _needs_more_rows(verdict, evidence) and (more := evidence.with_more_rows(verdict.undecided)):
            bound.arguments[first] = evidence = more
            verdict = function(*bound.args, **bound.kwargs)
        verdict.check, verdict.evidence, verdict.limits = function.__name__, evidence, dict(limits)
        announce(verdict)
        return verdict

    return recorded


@check
def that(evidence: object, *, holds: bool, code: str, claim: str) -> Verdict:
    """Judge your own condition: give it a violation code that a control can name, and put `evidence` in the receipt."""
    return Verdict(claim, [] if holds else [Violation(code=code, message=f"not true: {claim}")])


def refuse_negative(**limits: float) -> None:
    """Raise BadInput if one of the limits is negative."""
    for name, limit in limits.items():
        if limit < 0:
            raise BadInput(f"{name} is a size and cannot be negative, but is {limit}")


def _needs_more_rows(verdict: Verdict, evidence: object) -> bool:
    return not verdict.violations and bool(
        verdict.undecided or (isinstance(evidence, Growing) and evidence.is_a_glance)
    )
