"""Gathers the results, writes the receipt and prints the decision. This runs only in pytest's main process."""

import re
from collections.abc import Generator, Iterator
from contextlib import ExitStack, contextmanager, suppress
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

import pytest

from pytest_qlora.core.errors import QloraError, boundary
from pytest_qlora.core.files import write_atomically
from pytest_qlora.core.paths import OUTPUT_FOLDER
from pytest_qlora.core.text import printable
from pytest_qlora.gate.comparison import Comparison
from pytest_qlora.gate.receipt import Receipt, is_receipt
from pytest_qlora.harness import publishing
from pytest_qlora.harness.assembly import assemble
from pytest_qlora.harness.item_report import ItemReport
from pytest_qlora.harness.startup import receipt_path, withdraw_receipt
from pytest_qlora.harness.state import STATE, is_gate, runs_no_tests
from pytest_qlora.lab.cache import in_use
from pytest_qlora.lab.workers import cache_folder
from pytest_qlora.report import html
from pytest_qlora.report.terminal import decision_line, summary_lines
from pytest_qlora.subjects.quality.measure.server import forget_served_replies

_COLOURS = {"PROMOTE": "green", "HOLD": "yellow", "REJECT": "red"}
_CONTRACT_ITEM = re.compile(r"[\[-](candidate|control-\w+)[\]-]")


class Recorder:
    def __init__(self, config: pytest.Config) -> None:
        self.config, self.state = config, config.stash[STATE]
        self.output = self.state.recipe_file.parent / OUTPUT_FOLDER
        given = config.getoption("qlora_receipt")
        self.path = receipt_path(config, self.state.recipe_file.parent)
        if (
            given
            and self.path.exists()
            and (self.path.is_dir() or self.path.stat().st_size)
            and not is_receipt(self.path)
        ):
            raise pytest.UsageError(f"--qlora-receipt: {given} exists and is not a receipt, so it is not overwritten")
        self.item_reports: list[ItemReport] = []
        self.failures: dict[str, str] = {}
        """What went wrong with each item or collector that failed without sending an item report, by node id."""
        self.errors: list[str] = []
        """A message for each output that could not be written."""
        self.report: Path | None = html.beside(self.path)
        self.rows: Path | None = None
        self.promoted: Comparison | None = None
        self.junit_properties: dict[str, list[tuple[str, object]]] = {}
        self.began = False
        self.receipt: Receipt | None = None

    def _begin(self) -> None:
        """Start recording, once: withdraw the last receipt, and lock the cache against pruning until the run ends."""
        if not self.began and not runs_no_tests(self.config):
            self.began = True
            withdraw_receipt(self.config, self.state.recipe_file.parent)
            cache_lock = ExitStack()
            self.config.add_cleanup(cache_lock.close)
            with suppress(OSError):  # The first measurement will say what is wrong with the cache.
                cache_lock.enter_context(in_use(cache_folder(self.state.recipe_file.parent)))

    def pytest_sessionstart(self) -> None:
        if self.config.getoption("qlora_gate") or self.config.getoption("qlora_receipt"):
            self._begin()

    def pytest_runtest_logstart(self, nodeid: str) -> None:
        if nodeid in self.state.planned or (
            self.config.getoption("dist", "no") != "no" and _CONTRACT_ITEM.search(nodeid)
        ):
            self._begin()

    def pytest_collectreport(self, report: pytest.CollectReport) -> None:
        if report.failed:
            self.failures[report.nodeid] = "could not be collected"

    @pytest.hookimpl(tryfirst=True)  # This must run before --junitxml reads the item's properties.
    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        if sent := getattr(report, "qlora", None):
            self._begin()
            self.item_reports.append(item_report := ItemReport.model_validate_json(sent))
            fields = item_report.result.model_dump(include={"contract", "control", "status"}, exclude_none=True)
            self.junit_properties[report.nodeid] = [(f"qlora.{name}", value) for name, value in fields.items()]
        elif report.failed:
            crashed = report.when not in ("setup", "call", "teardown")
            self.failures[report.nodeid] = "its pytest worker crashed" if crashed else "failed"
        if report.when == "teardown":
            report.user_properties = [*report.user_properties, *self.junit_properties.pop(report.nodeid, [])]

    @pytest.hookimpl(trylast=True)  # This must run after xdist has heard from every worker.
    def pytest_sessionfinish(self, session: pytest.Session) -> None:
        if self.state.usage_error or self.state.planned:
            self._begin()
        if self.state.usage_error:
            session.exitstatus = pytest.ExitCode.USAGE_ERROR
        elif self.began and session.exitstatus != pytest.ExitCode.USAGE_ERROR:
            self._write_receipt(session)
        promoted = self.receipt is not None and self.receipt.predicate.decision == "PROMOTE"
        nothing_failed = session.exitstatus in (pytest.ExitCode.OK, pytest.ExitCode.NO_TESTS_COLLECTED)
        gated = self.config.getoption("qlora_gate") or (self.began and is_gate(self.config))
        if gated and nothing_failed and not promoted:
            session.exitstatus = pytest.ExitCode.TESTS_FAILED

    def _write_receipt(self, session: pytest.Session) -> None:
        if session.exitstatus in (pytest.ExitCode.INTERRUPTED, pytest.ExitCode.INTERNAL_ERROR):
            self.state.problems.append("the run was interrupted")
        else:
            with self._recording_errors("clear the server's answers from the cache"):
                forget_served_replies(cache_folder(self.output.parent), self.output.parent)
        finished = datetime.now(UTC)
        with self._recording_errors("write the receipt"):
            receipt = assemble(self.state, self.item_reports, self.failures, finished)
            text = receipt.as_json()
            for path in (self.output / "receipts" / f"{finished:%Y%m%dT%H%M%S.%f}Z.json", self.path):
                write_atomically(path, text)
            self.receipt = receipt
        if self.receipt is None:
            session.exitstatus = pytest.ExitCode.INTERNAL_ERROR
        else:
            self._publish(self.receipt)

    def _publish(self, receipt: Receipt) -> None:
        """Write the other outputs, once the receipt is written. A failure here does not change the decision."""
        report, self.report = html.beside(self.path), None
        with self._recording_errors("compare with the promoted adapter"):
            self.promoted = publishing.comparison_with_promoted(receipt, self.state.recipe_file)
        with self._recording_errors("write the report"):
            publishing.write_report(receipt, self.promoted, report)
            self.report = report
        with self._recording_errors("write the rows"):
            self.rows = publishing.write_rows(receipt, publishing.rows_beside(self.path))
        with self._recording_errors("write to GITHUB_STEP_SUMMARY"):
            publishing.append_step_summary(receipt, self.promoted)
        with self._recording_errors("add to the JUnit XML"):
            publishing.add_junit_properties(self.config, receipt)

    @contextmanager
    def _recording_errors(self, action: str) -> Iterator[None]:
        """Catch an error in the block, and keep it for the summary as "cannot <action>: ..."."""
        try:
            with boundary():
                yield
        except QloraError as error:
            self.errors.append(f"cannot {action}: {error}")

    # This wraps pytest's own sections and prints after them, so that the decision is on the last screen.
    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_terminal_summary(self, terminalreporter: pytest.TerminalReporter) -> Generator[None, None, None]:
        verbose, stats = self.config.get_verbosity() > 0, terminalreporter.stats
        # Hide the failures that the qlora summary explains, so that pytest prints only the crashes and no verdict is
        # shown twice. They are put back afterwards, for the counts in pytest's last line.
        all_failures: dict[str, list[Any]] = {
            name: reports
            for name, reports in stats.items()
            if name in ("failed", "error") and self.receipt and not verbose
        }
        summarized = [
            report for reports in all_failures.values() for report in reports if getattr(report, "qlora_message", None)
        ]
        stats.update(
            {name: [report for report in reports if report not in summarized] for name, reports in all_failures.items()}
        )
        try:
            yield
        finally:
            stats.update(all_failures)
        explained = {
            r.nodeid: [line.removeprefix("  ") for line in r.qlora_message.splitlines()[1:]] for r in summarized
        }
        self._summarize(terminalreporter, explained, verbose=verbose)

    def _summarize(
        self, terminalreporter: pytest.TerminalReporter, explained: dict[str, list[str]], *, verbose: bool
    ) -> None:
        write = terminalreporter.write_line
        if self.state.usage_error and self.config.getoption("dist", "no") != "no":
            write(f"ERROR: {self.state.usage_error}", red=True)
        for error in self.errors:
            write(printable(f"ERROR: {error}"), red=True)
        if self.receipt is None:
            return
        run, here = self.receipt.predicate, self.config.invocation_params.dir
        terminalreporter.ensure_newline()
        terminalreporter.section("qlora")
        write(decision_line(run), bold=True, **{_COLOURS[run.decision]: True})
        for line in summary_lines(self.receipt, self.promoted, explained, verbose=verbose):
            write(printable(line))
        paths = {"report": self.report, "rows": self.rows, "receipt": self.path}
        paths |= {"package": self.output / self.receipt.package} if self.receipt.package else {}
        shown = (f"{what}: {p.relative_to(here) if p.is_relative_to(here) else p}" for what, p in paths.items() if p)
        write(printable("  ".join(shown)))
