"""What a check says of its evidence."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any, Literal

from pytest_qlora.core.frozen import Frozen
from pytest_qlora.core.text import printable


class Violation(Frozen):
    code: str
    message: str

    def __str__(self) -> str:
        return f"{self.code}: {self.message}"


@dataclass(repr=False)
class Verdict:
    """True if it holds: there is no violation, and no doubt."""

    summary: str
    """The figures on one line."""
    violations: list[Violation] = field(default_factory=list)
    doubt: Violation | None = None
    """Why the evidence cannot tell."""
    details: list[str] = field(default_factory=list)
    warnings: list[Violation] = field(default_factory=list)
    unverified: list[str] = field(default_factory=list)
    figures: dict[str, Any] = field(default_factory=dict)

    # Filled in by `@check`.
    check: str = ""
    limits: dict[str, Any] = field(default_factory=dict)
    evidence: object = None
    asserted: bool = False

    @property
    def status(self) -> Literal["held", "violated", "inconclusive"]:
        return "violated" if self.violations else "inconclusive" if self.doubt else "held"

    @property
    def headline(self) -> str:
        return str(self.violations[0] if self.violations else self.doubt or self.summary)

    def __bool__(self) -> bool:
        self.asserted = True
        return self.status == "held"

    def __str__(self) -> str:
        warnings = [f"warning: {warning}" for warning in self.warnings]
        return printable("\n  ".join([self.headline, *map(str, self.violations[1:]), *self.details, *warnings]))

    def __repr__(self) -> str:
        return printable(f"<{self.status}: {self.headline}>")


_made: ContextVar[list[Verdict] | None] = ContextVar("verdicts", default=None)


@contextmanager
def watching_verdicts() -> Iterator[list[Verdict]]:
    """Collects every verdict made in the block, which is how a forgotten `assert` is noticed."""
    made: list[Verdict] = []
    token = _made.set(made)
    try:
        yield made
    finally:
        _made.reset(token)


def announce(verdict: Verdict) -> None:
    if (made := _made.get()) is not None:
        made.append(verdict)
