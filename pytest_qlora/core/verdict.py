"""The verdict that a check returns, and the violations in it."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any, Literal

from pytest_qlora.core.frozen import Frozen
from pytest_qlora.core.text import printable

VerdictStatus = Literal["held", "violated", "inconclusive", "not_applicable"]


class Violation(Frozen):
    code: str
    message: str

    def __str__(self) -> str:
        return f"{self.code}: {self.message}"


@dataclass(repr=False)
class Verdict:
    """The result of one check. It is truthy unless it is violated or inconclusive, so a contract can assert it."""

    summary: str
    """The figures on one line."""
    violations: list[Violation] = field(default_factory=list)
    doubt: Violation | None = None
    """Why the evidence cannot decide, if the verdict is inconclusive."""
    details: list[str] = field(default_factory=list)
    warnings: list[Violation] = field(default_factory=list)
    unverified: list[str] = field(default_factory=list)
    """What the check did not cover, for the receipt's "not verified" list."""
    figures: dict[str, Any] = field(default_factory=dict)
    applies: bool = True
    """False if the evidence shows that there is nothing to judge. Such a verdict neither blocks nor verifies."""
    undecided: list[str] = field(default_factory=list)
    """The cohorts for which another round of rows could decide the verdict."""

    # `@check` fills in the next three fields, and `__bool__` sets `asserted`.
    check: str = ""
    limits: dict[str, Any] = field(default_factory=dict)
    evidence: object = None
    asserted: bool = False

    @property
    def status(self) -> VerdictStatus:
        if self.violations:
            return "violated"
        return "inconclusive" if self.doubt else "held" if self.applies else "not_applicable"

    @property
    def fails(self) -> bool:
        return bool(self.violations or self.doubt)

    @property
    def headline(self) -> str:
        return str(self.violations[0] if self.violations else self.doubt or self.summary)

    def __bool__(self) -> bool:
        self.asserted = True
        return not self.fails

    def __str__(self) -> str:
        warnings = [f"warning: {warning}" for warning in self.warnings]
        return printable("\n  ".join([self.headline, *map(str, self.violations[1:]), *self.details, *warnings]))

    def __repr__(self) -> str:
        return printable(f"<{self.status}: {self.headline}>")


_made: ContextVar[list[Verdict] | None] = ContextVar("verdicts", default=None)


@contextmanager
def watching_verdicts() -> Iterator[list[Verdict]]:
    """Collect every verdict made in the block. The harness uses the list to notice a forgotten `assert`."""
    made: list[Verdict] = []
    token = _made.set(made)
    try:
        yield made
    finally:
        _made.reset(token)


def announce(verdict: Verdict) -> None:
    """Add a verdict to the list of the innermost `watching_verdicts` block, if there is one."""
    if (made := _made.get()) is not None:
        made.append(verdict)
