"""Works out the status of each contract and control, and attaches the result to pytest's report of the item.

These hooks run in whichever process runs the item.
"""

from collections.abc import Generator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import pytest

from pytest_qlora.core.errors import CannotMeasure, NotApplicable, QloraError, boundary, explain
from pytest_qlora.core.text import printable
from pytest_qlora.core.verdict import Verdict, watching_verdicts
from pytest_qlora.gate.decision import Planned, Result, Status
from pytest_qlora.harness.item_report import item_report_for
from pytest_qlora.harness.markers import fixtures_of, needed_table
from pytest_qlora.harness.state import STATE

_STATUS_DISPLAY = {
    "caught": ("passed", "c", ("CAUGHT", {"green": True})),
    "escaped": ("failed", "F", ("ESCAPED", {"red": True})),
    "inconclusive": ("failed", "F", ("INCONCLUSIVE", {"red": True})),
    "not_applicable": ("not applicable", "n", ("NOT APPLICABLE", {"yellow": True})),
    "error": ("error", "E", ("ERROR", {"red": True})),
}
"""For each status: its category in pytest's last line, its progress letter, and its word under -v."""


@dataclass
class _Outcome:
    status: Status | None = None
    message: str = ""
    verdicts: list[Verdict] = field(default_factory=list)
    seconds: float = 0

    def end(self, status: Status, message: str) -> None:
        """Record the status, and skip or fail the item so that pytest's own outcome agrees with it."""
        self.status, self.message = status, message
        if status in ("skipped", "not_applicable"):
            raise pytest.skip.Exception(printable(message), _use_item_location=True) from None
        if status not in ("held", "caught"):
            raise pytest.fail.Exception(printable(message), pytrace=False) from None

    def end_with(self, error: Exception) -> None:
        kinds: dict[type, Status] = {NotApplicable: "not_applicable", CannotMeasure: "skipped"}
        self.end(kinds.get(type(error), "error"), explain(error))


_EXPECTED_ERRORS = (QloraError, OSError, MemoryError)
"""Errors that are shown as a message. Any other is a bug in the contract or in this plugin, and keeps its traceback."""
_OUTCOME = pytest.StashKey[_Outcome]()


def _plan(item: pytest.Item) -> Planned | None:
    return item.config.stash[STATE].planned.get(item.nodeid)


@pytest.hookimpl(wrapper=True)
def pytest_runtest_setup(item: pytest.Item) -> Generator[None, None, None]:
    outcome = item.stash[_OUTCOME] = _Outcome()
    try:
        return (yield)
    except _EXPECTED_ERRORS as error:
        if _plan(item) is None and not isinstance(error, QloraError):
            raise
        outcome.end_with(error)


@pytest.hookimpl(specname="pytest_runtest_setup", tryfirst=True)
def pytest_require_needed_table(item: pytest.Item) -> None:
    table, lab = needed_table(item), item.config.stash[STATE].lab
    if table and lab and table not in lab.recipe.model_fields_set:
        raise CannotMeasure(f"it is required, and the recipe has no [{table}]; add that, or waive it in [gate.waive]")


@pytest.hookimpl(wrapper=True)
def pytest_runtest_call(item: pytest.Item) -> Generator[None, None, None]:
    if (plan := _plan(item)) is None:
        return (yield)
    outcome = item.stash[_OUTCOME]
    with watching_verdicts() as outcome.verdicts:
        try:
            yield
        except _EXPECTED_ERRORS as error:
            outcome.end_with(error)
        except AssertionError as error:
            if not _is_own_assert(error, item):
                raise
            _end_after_failed_assert(plan, outcome, error)
        else:
            _end_after_pass(plan, outcome)


def _is_own_assert(error: AssertionError, item: pytest.Item) -> bool:
    """Whether the assertion failed in the user's test code. One that fails inside a library counts as a crash."""
    traceback = error.__traceback__
    while traceback and traceback.tb_next:
        traceback = traceback.tb_next
    if traceback is None:
        return False
    file = Path(traceback.tb_frame.f_code.co_filename)
    return file == item.path or file.name == "conftest.py" or "@pytest_ar" in traceback.tb_frame.f_globals


def _end_after_failed_assert(plan: Planned, outcome: _Outcome, error: AssertionError) -> None:
    """End the item as violated or inconclusive or, if it is a control, as caught or escaped."""
    failing = [verdict for verdict in outcome.verdicts if verdict.asserted and verdict.fails]
    verdict = next((verdict for verdict in reversed(failing) if verdict.violations), failing[-1] if failing else None)
    text = str(verdict) if verdict is not None else str(error) or "an assert failed"
    found = [text] if verdict is None else [str(each) for each in (*verdict.violations, verdict.doubt) if each]
    if plan.control is None:
        outcome.end(verdict.status if verdict is not None else "violated", text)
    elif matching := [message for message in found if plan.is_caught_by(message)]:
        outcome.end("caught", matching[0])
    else:
        outcome.end("escaped", f"expected {plan.violates}, but got {text}")


def _end_after_pass(plan: Planned, outcome: _Outcome) -> None:
    """End an item that raised nothing. A contract is held only if it asserted every verdict and none failed."""
    verdicts = outcome.verdicts
    unasserted = next((verdict for verdict in verdicts if not verdict.asserted), None)
    hint = f"the verdict of checks.{unasserted.check} was never asserted" if unasserted is not None else ""
    if verdicts and not hint and all(verdict.status == "not_applicable" for verdict in verdicts):
        outcome.end("not_applicable", "; ".join(verdict.summary for verdict in verdicts))
    elif plan.control:
        seen = hint or (verdicts[-1].headline if verdicts else "it made no check")
        outcome.end("escaped", f"the contract passed with {plan.fault} planted: {seen}")
    elif hint:
        outcome.end("error", f"{hint}; write `assert` before it")
    elif ignored := [verdict for verdict in verdicts if verdict.fails]:
        outcome.end("error", f"the contract passed although one of its checks did not hold: {ignored[0]}")
    else:
        outcome.end("held", "; ".join(verdict.summary for verdict in verdicts))


@pytest.hookimpl(wrapper=True, tryfirst=True)  # The outermost wrapper sees other plugins' changes to the report.
def pytest_runtest_makereport(
    item: pytest.Item, call: pytest.CallInfo[None]
) -> Generator[None, pytest.TestReport, pytest.TestReport]:
    report = yield
    if (plan := _plan(item)) is None:
        return report
    outcome = item.stash.setdefault(_OUTCOME, _Outcome())
    outcome.seconds += report.duration
    if report.passed and call.when != "call":
        return report
    if outcome.status is None or call.when == "teardown":
        _classify_other_ending(item, plan, outcome, report, call)
    else:  # There is no traceback, so the qlora summary can show the whole message in pytest's place.
        report.qlora_message = outcome.message  # type: ignore[attr-defined]
    assert outcome.status is not None
    result = Result(
        **plan.model_dump(),
        status=outcome.status,
        message=outcome.message.partition("\n")[0],
        isolated=all(fixture.isolated for fixture in fixtures_of(item)),
        seconds=round(outcome.seconds, 2),
    )
    try:
        with boundary():
            sent = item_report_for(item.config, result, outcome.verdicts).model_dump_json()
        report.qlora_status, report.qlora = outcome.status, sent  # type: ignore[attr-defined]
    except QloraError as error:
        report.outcome, report.longrepr = "failed", printable(f"its result cannot be recorded: {error}")
        vars(report).pop("qlora_message", None)
    return report


def _classify_other_ending(
    item: pytest.Item, plan: Planned, outcome: _Outcome, report: pytest.TestReport, call: pytest.CallInfo[None]
) -> None:
    """Set the status of an item that a crash, a skip or an xfail ended, rather than its assert or a measurement."""
    outcome.status, outcome.message = "error", call.excinfo.exconly() if call.excinfo else "another plugin ended it"
    by_marker = call.when == "setup" and any(item.get_closest_marker(name) for name in ("skip", "skipif"))
    if hasattr(report, "wasxfail"):
        del report.wasxfail
        outcome.message = "xfail cannot be used in a contract"
    elif report.skipped and plan.control and not by_marker:
        outcome.status, outcome.message = "escaped", f"the control was skipped: {call.excinfo and call.excinfo.value}"
    elif report.skipped:
        outcome.status, outcome.message = "skipped", str(call.excinfo.value) if call.excinfo else ""
        return
    else:
        return
    report.outcome, report.longrepr = "failed", outcome.message


@pytest.hookimpl(tryfirst=True)
def pytest_report_teststatus(report: pytest.TestReport | pytest.CollectReport) -> Any:
    return _STATUS_DISPLAY.get(getattr(report, "qlora_status", ""))
