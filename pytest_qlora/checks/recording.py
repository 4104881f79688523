"""What makes a function a check."""

import functools
import inspect
import math
from collections.abc import Callable
from typing import ParamSpec

from pytest_qlora.core.errors import BadInput
from pytest_qlora.core.evidence.growing import Growing
from pytest_qlora.core.verdict import Verdict, announce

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
