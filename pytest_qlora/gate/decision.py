"""What became of each contract and control in a run, and the one function that decides from that."""

import re
from collections.abc import Iterator
from typing import Any, Literal

from pytest_qlora.core.frozen import Frozen, sparse
from pytest_qlora.core.text import count, some_of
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


Decision = Literal["PROMOTE", "HOLD", "REJECT"]
NOT_RUN = "required, but no such contract was collected"
_IDLE_CONTROLS_COUNTED = re.compile(r"0\.[0-4]\.")
"""The versions in which a control that was not applicable counted as one."""


def decide(run: Run, version: str | None = None) -> tuple[Decision, list[str]]:
    """The decision and its reasons, by the rules of the `version` of pytest-qlora that made the run."""
    if violated := [result for result in run.results if result.control is None and result.status == "violated"]:
        return "REJECT", [f"{result.contract}: {result.message}" for result in violated]
    reasons = list(dict.fromkeys([*run.problems, *_unfinished(run), *_not_shown(run, version)]))
    # Whatever did not run also judged nothing, which need not be said twice.
    reasons = reasons or list(_not_judged(run))
    return ("HOLD", reasons) if reasons else ("PROMOTE", [])


def _unfinished(run: Run) -> Iterator[str]:
    ran = {result.id for result in run.results}
    for contract in run.required:
        planned = [item for item in run.planned if item.contract == contract]
        if not planned:
            yield f"{contract}: {NOT_RUN}"
        elif missing := [item.id.partition("::")[2] for item in planned if item.id not in ran]:
            yield f"{contract}: {count(len(missing), 'item')} deselected or not reached: {some_of(missing, 2)}"


def _not_shown(run: Run, version: str | None) -> Iterator[str]:
    idle = {result.id: result for result in run.results if result.control and result.status == "not_applicable"}
    idle = {} if _IDLE_CONTROLS_COUNTED.match(version or "") else idle
    controlled = {item.case for item in run.planned if item.control and item.id not in idle}
    for result in run.results:
        wanted = "caught" if result.control else "held"
        if result.status not in (wanted, "not_applicable"):
            yield f"{_name(result)}: {result.status}: {result.message}"
        elif result.status == "held" and result.case not in controlled:
            why = next((f" that applies ({other.message})" for other in idle.values() if other.case == result.case), "")
            name = result.id.partition("::")[2]
            yield f"{result.contract}: {name} has no control{why}, so nothing shows that it can fail"


def _name(result: Result) -> str:
    return f"{result.contract}, control {result.control}" if result.control else result.contract


def _not_judged(run: Run) -> Iterator[str]:
    passed = [
        judgement
        for result in run.results
        if result.control is None and result.status in ("held", "not_applicable")
        for judgement in result.judgements
        if judgement.cohort is not None
        # A starter that the base fails has been judged too: it is listed as not verified.
        and (judgement.status == "not_applicable" or judgement.status == result.status == "held")
    ]
    needed = {"improves": "gain"} | ({} if run.single_purpose else {"does_not_regress": "regression"})
    for check, what in needed.items():
        if not any(judgement.check == check and judgement.status == "held" for judgement in passed):
            yield f"no contract judged the candidate's {what} (checks.{check})"
    for cohort in run.cohorts:
        if not any(judgement.cohort == cohort for judgement in passed):
            yield f'no contract judged the cohort "{cohort}"'
