"""Gathering results into the decision and the receipt. Runs in the main process only."""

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
from pytest_qlora.harness.item_report import Dispatch
from pytest_qlora.harness.startup import receipt_path, withdraw_receipt
from pytest_qlora.harness.state import STATE, is_gate, only_lists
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
        self.dispatches: list[Dispatch] = []
        self.failures: dict[str, str] = {}
        """Failed items and collectors that sent no result."""
        self.errors: list[str] = []
        """What could not be written."""
        self.report: Path | None = html.beside(self.path)
        self.rows: Path | None = None
        self.promoted: Comparison | None = None
        self.statuses: dict[str, list[tuple[str, object]]] = {}
        self.began = False
        self.receipt: Receipt | None = None

    def _begin(self) -> None:
        if not self.began and not only_lists(self.config):
            self.began = True
            withdraw_receipt(self.config, self.state.recipe_file.parent)
            held = ExitStack()
            self.config.add_cleanup(held.close)
            with suppress(OSError):  # The first measurement will say what is wrong with the cache.
                held.enter_context(in_use(cache_folder(self.state.recipe_file.parent)))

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

    @pytest.hookimpl(tryfirst=True)  # Before --junitxml reads the item's properties.
    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        if sent := getattr(report, "qlora", None):
            self._begin()
            self.dispatches.append(dispatch := Dispatch.model_validate_json(sent))
            named = dispatch.result.model_dump(include={"contract", "control", "status"}, exclude_none=True)
            self.statuses[report.nodeid] = [(f"qlora.{name}", value) for name, value in named.items()]
        elif report.failed:
            crashed = report.when not in ("setup", "call", "teardown")
            self.failures[report.nodeid] = "its pytest worker crashed" if crashed else "failed"
        if report.when == "teardown":
            report.user_properties = [*report.user_properties, *self.statuses.pop(report.nodeid, [])]

    @pytest.hookimpl(trylast=True)  # After xdist has heard from every worker.
    def pytest_sessionfinish(self, session: pytest.Session) -> None:
        if self.state.usage_error or self.state.planned:
            self._begin()
        if self.state.usage_error:
            session.exitstatus = pytest.ExitCode.USAGE_ERROR
        elif self.began and session.exitstatus != pytest.ExitCode.USAGE_ERROR:
            self._write_receipt(session)
        promoted = self.receipt is not None and self.receipt.predicate.decision == "PROMOTE"
        lenient = session.exitstatus in (pytest.ExitCode.OK, pytest.ExitCode.NO_TESTS_COLLECTED)
        gated = self.config.getoption("qlora_gate") or (self.began and is_gate(self.config))
        if gated and lenient and not promoted:
            session.exitstatus = pytest.ExitCode.TESTS_FAILED

    def _write_receipt(self, session: pytest.Session) -> None:
        if session.exitstatus in (pytest.ExitCode.INTERRUPTED, pytest.ExitCode.INTERNAL_ERROR):
            self.state.problems.append("the run was interrupted")
        else:
            with self._noting("clear the server's answers from the cache"):
                forget_served_replies(cache_folder(self.output.parent), self.output.parent)
        finished = datetime.now(UTC)
        with self._noting("write the receipt"):
            receipt = assemble(self.state, self.dispatches, self.failures, finished)
            text = receipt.as_json()
            for path in (self.output / "receipts" / f"{finished:%Y%m%dT%H%M%S.%f}Z.json", self.path):
                write_atomically(path, text)
            self.receipt = receipt
        if self.receipt is None:
            session.exitstatus = pytest.ExitCode.INTERNAL_ERROR
        else:
            self._publish(self.receipt)

    def _publish(self, receipt: Receipt) -> None:
        """The receipt is written, and the decision stands whatever becomes of its reports."""
        report, self.report = html.beside(self.path), None
        with self._noting("compare with the promoted adapter"):
            self.promoted = publishing.against_promoted(receipt, self.state.recipe_file)
        with self._noting("write the report"):
            publishing.write_report(receipt, self.promoted, report)
            self.report = report
        with self._noting("write the rows"):
            self.rows = publishing.write_rows(receipt, publishing.rows_beside(self.path))
        with self._noting("write to GITHUB_STEP_SUMMARY"):
            publishing.append_step_summary(receipt, self.promoted)
        with self._noting("add to the JUnit XML"):
            publishing.add_junit_properties(self.config, receipt)

    @contextmanager
    def _noting(self, action: str) -> Iterator[None]:
        try:
            with boundary():
                yield
        except QloraError as error:
            self.errors.append(f"cannot {action}: {error}")

    # Around pytest's own sections, so that the decision is on the last screen.
    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_terminal_summary(self, terminalreporter: pytest.TerminalReporter) -> Generator[None, None, None]:
        verbose, stats = self.config.get_verbosity() > 0, terminalreporter.stats
        # The summary tells each verdict once. pytest keeps the crashes, and gets all back for its last line.
        kept: dict[str, list[Any]] = {
            name: reports
            for name, reports in stats.items()
            if name in ("failed", "error") and self.receipt and not verbose
        }
        told = [report for reports in kept.values() for report in reports if getattr(report, "qlora_told", None)]
        stats.update({name: [report for report in reports if report not in told] for name, reports in kept.items()})
        try:
            yield
        finally:
            stats.update(kept)
        explained = {r.nodeid: [line.removeprefix("  ") for line in r.qlora_told.splitlines()[1:]] for r in told}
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
