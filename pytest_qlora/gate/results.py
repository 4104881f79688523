"""What became of each contract and control in a run."""

from typing import Any, Literal

from pytest_qlora.core.frozen import Frozen, sparse
from pytest_qlora.core.verdict import VerdictStatus, Violation

Status = Literal["held", "violated", "inconclusive", "caught", "escaped", "skipped", "not_applicable", "error"]


class Judgement(Frozen):
    """A verdict, as the receipt keeps it."""

    check: str
    limits: dict[str, Any]
    evidence: str
    """Its key in the receipt's `evidence`."""
    cohort: str | None = None
    status: VerdictStatus
    summary: str
    violations: list[Violation] = []
    doubt: Violation | None = None
    warnings: list[Violation] = []
    details: list[str] = []
    figures: dict[str, Any] = {}


class Planned(Frozen):
    """One item of a contract: its candidate, or one of its controls."""

    id: str
    contract: str
    case: str
    """The id of the candidate item. A control and its candidate share it."""
    control: str | None = None
    fault: str | None = None
    """The fault with its arguments."""
    violates: str | None = None
    """The code that catches the control. Where any of several does, " or " stands between them."""

    def is_caught_by(self, message: str) -> bool:
        """Whether a violation, or an assert's own message, begins with such a code."""
        return message.partition("\n")[0].partition(":")[0] in (self.violates or "").split(" or ")


class Result(Planned):
    status: Status
    message: str = ""
    judgements: list[Judgement] = []
    uninformative: bool = False
    """A control that was caught while its candidate failed too."""
    isolated: bool = True
    """False where the contract used a live model in pytest's own process."""
    seconds: float = 0


class Run(Frozen):
    """All that the decision depends on."""

    required: list[str]
    waived: dict[str, str]
    cohorts: list[str]
    planned: list[Planned]
    """Every item of the collected contracts, whether or not it was selected."""
    results: list[Result]
    problems: list[str] = []
    """What went wrong outside any contract."""
    single_purpose: bool = sparse(False)
    """General behaviour is not required of the adapter."""
