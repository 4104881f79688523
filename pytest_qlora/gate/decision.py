"""The result of each contract and control in a run, and the one function that turns them into a decision."""

import re
from collections.abc import Iterator
from typing import Any, Literal

from pytest_qlora.core.frozen import Frozen, sparse
from pytest_qlora.core.text import count, some_of
from pytest_qlora.core.verdict import VerdictStatus, Violation

Status = Literal["held", "violated", "inconclusive", "caught", "escaped", "skipped", "not_applicable", "error"]
Decision = Literal["PROMOTE", "HOLD", "REJECT"]
NOT_RUN = "required, but no such contract was collected"
NOT_REACHED = "deselected or not reached"
NO_CONTROL = "so nothing shows that it can fail"
_COUNTS_INAPPLICABLE_CONTROLS = re.compile(r"0\.[0-4]\.")
"""Matches the old versions in which a control that was not applicable still counted as a contract's control."""


class Judgement(Frozen):
    """A verdict, as the receipt keeps it."""

    check: str
    limits: dict[str, Any]
    evidence: str
    """The key of the judged evidence in the receipt's `evidence`."""
    cohort: str | None = None
    status: VerdictStatus
    summary: str
    violations: list[Violation] = []
    doubt: Violation | None = None
    warnings: list[Violation] = []
    details: list[str] = []
    figures: dict[str, Any] = {}


class Planned(Frozen):
    """One pytest item of a contract: its run on the candidate, or on one of its controls."""

    id: str
    contract: str
    case: str
    """The id of the contract's item for the candidate. Its controls have the same `case`."""
    control: str | None = None
    fault: str | None = None
    """The fault with its arguments."""
    violates: str | None = None
    """The violation code that catches the control. Alternatives are joined with " or "."""

    def is_caught_by(self, message: str) -> bool:
        """Whether a violation, or the message of a bare `assert`, begins with one of the codes in `violates`."""
        return message.partition("\n")[0].partition(":")[0] in (self.violates or "").split(" or ")


class Result(Planned):
    status: Status
    message: str = ""
    judgements: list[Judgement] = []
    uninformative: bool = False
    """True for a control that was caught while the candidate failed too, so that catching it shows little."""
    isolated: bool = True
    """False if the contract used a live model in pytest's own process."""
    seconds: float = 0


class Run(Frozen):
    """Everything that the decision depends on."""

    required: list[str]
    waived: dict[str, str]
    cohorts: list[str]
    planned: list[Planned]
    """Every item of the collected contracts, whether or not it was selected."""
    results: list[Result]
    problems: list[str] = []
    """What went wrong outside any contract."""
    single_purpose: bool = sparse(False)
    """True if the adapter does not have to keep general behaviour."""


def decide(run: Run, version: str | None = None) -> tuple[Decision, list[str]]:
    """Return the decision and its reasons, by the rules of the `version` of pytest-qlora that made the run."""
    if violated := [result for result in run.results if result.control is None and result.status == "violated"]:
        return "REJECT", [f"{result.contract}: {result.message}" for result in violated]
    reasons = list(dict.fromkeys([*run.problems, *_unfinished(run), *_unproven(run, version)]))
    # A contract that did not run also judged nothing, and that need not be reported twice.
    reasons = reasons or list(_not_judged(run))
    return ("HOLD", reasons) if reasons else ("PROMOTE", [])


def reason_for(result: Result) -> str:
    """Word the reason that a HOLD records for a contract that did not hold, or a control that was not caught."""
    name = f"{result.contract}, control {result.control}" if result.control else result.contract
    return f"{name}: {result.status}: {result.message}"


def _unfinished(run: Run) -> Iterator[str]:
    """Yield a reason for each required contract that was not collected, or did not run in full."""
    ran = {result.id for result in run.results}
    for contract in run.required:
        planned = [item for item in run.planned if item.contract == contract]
        if not planned:
            yield f"{contract}: {NOT_RUN}"
        elif missing := [item.id.partition("::")[2] for item in planned if item.id not in ran]:
            yield f"{contract}: {count(len(missing), 'item')} {NOT_REACHED}: {some_of(missing, 2)}"


def _unproven(run: Run, version: str | None) -> Iterator[str]:
    """Yield a reason for each contract that did not hold or has no control, and each control that was not caught."""
    inapplicable = {result.id: result for result in run.results if result.control and result.status == "not_applicable"}
    inapplicable = {} if _COUNTS_INAPPLICABLE_CONTROLS.match(version or "") else inapplicable
    controlled = {item.case for item in run.planned if item.control and item.id not in inapplicable}
    for result in run.results:
        wanted = "caught" if result.control else "held"
        if result.status not in (wanted, "not_applicable"):
            yield reason_for(result)
        elif result.status == "held" and result.case not in controlled:
            why = next(
                (f" that applies ({other.message})" for other in inapplicable.values() if other.case == result.case), ""
            )
            name = result.id.partition("::")[2]
            yield f"{result.contract}: {name} has no control{why}, {NO_CONTROL}"


def _not_judged(run: Run) -> Iterator[str]:
    """Yield a reason if no contract judged the gain or the regression, and for each cohort that none judged."""
    passed = [
        judgement
        for result in run.results
        if result.control is None and result.status in ("held", "not_applicable")
        for judgement in result.judgements
        if judgement.cohort is not None
        # A starter that the base fails counts as judged. The receipt lists it as not verified.
        and (judgement.status == "not_applicable" or judgement.status == result.status == "held")
    ]
    needed = {"improves": "gain"} | ({} if run.single_purpose else {"does_not_regress": "regression"})
    for check, what in needed.items():
        if not any(judgement.check == check and judgement.status == "held" for judgement in passed):
            yield f"no contract judged the candidate's {what} (checks.{check})"
    for cohort in run.cohorts:
        if not any(judgement.cohort == cohort for judgement in passed):
            yield f'no contract judged the cohort "{cohort}"'
