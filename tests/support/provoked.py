"""Tracks which violation codes the tests provoke end to end. With `--every-code`, the run fails if one is missing.

A code counts if it is emitted in pytest's own process, during an end-to-end test that passes. A test is end to end
if it uses a fixture of `REAL_INPUTS` or is marked `end_to_end`, and is not marked `hand_made`. These never count:

- anything after the test's own code has changed evidence with `model_copy`, as `gut` does;
- a verdict that `qlora verify` recomputes from a receipt, or that a further round of rows replaces;
- a warning, unless docs/violations.md marks its code as one.
"""

import contextlib
import re
import sys
import traceback
from collections import defaultdict

import pytest

from pytest_qlora.core import checking
from pytest_qlora.core.frozen import Frozen
from pytest_qlora.core.text import table_lines
from pytest_qlora.core.verdict import Violation
from pytest_qlora.gate import recomputing
from tests.docs import pages, source_codes

REAL_INPUTS = {"tiny_base", "random_base", "tokenizer_with"}
"""The fixtures that give real models and tokenizers. `project`, and each fixture built on it, uses `tiny_base`."""

EXEMPT = {
    "base.fp32_compute": "only given on a CUDA card",
    "environment.capability": "needs a CUDA card that is too old",
    "environment.no_bf16": "needs a CUDA card without bfloat16",
    "environment.shared_device": "needs another job on a CUDA card",
    "reserve.shared_device": "needs another job on a CUDA card",
    "reserve.fragmentation": "needs CUDA's caching allocator",
    "paging.too_slow": "only a CUDA card pages; `make test-gpu` provokes it",
    "paging.untimed": "only a CUDA card pages; `make test-gpu` provokes it",
    "paging.unneeded": "only a CUDA card pages",
    "load.within_noise": "needs kernels that round otherwise in a second process, as a CUDA card's do",
    "environment.bitsandbytes": "needs a broken installation of bitsandbytes, which is never mocked",
    "environment.untried_version": "needs another release of the training stack than the pinned one",
    "preflight.shapes": "the `preflight` fixture always has both shapes; it refuses evidence that a contract cut down",
}
"""The codes that CI cannot provoke, and why. Each subject's test_checks.py gives their checks made-up evidence."""


def warning_codes():
    cells = (row.get("Code", "") for row in pages.table_rows("docs/violations.md"))
    return {code for cell in cells if "(warning)" in cell for code in re.findall(r"`([^`]+)`", cell)}


def _called_from(module):
    return any(frame.f_globals is vars(module) for frame, _ in traceback.walk_stack(sys._getframe()))


@contextlib.contextmanager
def watching(warnings):
    """Yield a set that collects the codes emitted in the block, leaving out those that never count."""
    given, real = set(), True
    announce, make, copy = checking.announce, Violation.__init__, Frozen.model_copy

    def announced(verdict):
        if real and not _called_from(recomputing):
            given.update(found.code for found in (*verdict.violations, verdict.doubt) if found)
            given.update(found.code for found in verdict.warnings if found.code in warnings)
        announce(verdict)

    def made(self, **fields):  # The commands on receipts and exports give codes without a check.
        make(self, **fields)
        if real and not _called_from(checking):
            given.add(self.code)

    def copied(self, **options):
        nonlocal real
        by_a_test = sys._getframe(1).f_globals["__name__"].startswith("tests.")
        real &= not (by_a_test and type(self).__module__.endswith(".evidence"))
        return copy(self, **options)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(checking, "announce", announced)
        patch.setattr(Violation, "__init__", made)
        patch.setattr(Frozen, "model_copy", copied)
        yield given


def is_end_to_end(item):
    real = REAL_INPUTS & set(item.fixturenames) or item.get_closest_marker("end_to_end")
    return bool(real) and not item.get_closest_marker("hand_made")


class Tally:
    """A plugin that counts provoked codes. Each test's report carries them from xdist's worker to the controller."""

    def __init__(self, config):
        self.every, self.show = config.getoption("every_code"), config.getoption("show_codes")
        self.codes, self.warnings = source_codes.codes(), warning_codes()
        self.tests = defaultdict(list)

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_call(self, item):
        if not is_end_to_end(item):
            return (yield)
        with watching(self.warnings) as given:
            result = yield
        item.user_properties += [("provoked", code) for code in sorted(given & self.codes)]
        return result

    def pytest_runtest_logreport(self, report):
        if report.when == "call" and report.passed:
            for code in (value for name, value in report.user_properties if name == "provoked"):
                self.tests[code].append(report.nodeid)

    @property
    def missing(self):
        return sorted(self.codes - self.tests.keys() - EXEMPT.keys())

    def pytest_sessionfinish(self, session):
        is_worker = hasattr(session.config, "workerinput")
        if self.every and self.missing and not is_worker and session.exitstatus == pytest.ExitCode.OK:
            session.exitstatus = pytest.ExitCode.TESTS_FAILED

    def pytest_terminal_summary(self, terminalreporter):
        write = terminalreporter.write_line
        terminalreporter.section("violation codes")
        if self.show:
            rows = [(code, len(tests), min(tests)) for code, tests in sorted(self.tests.items())]
            for line in table_lines(rows, align="<>"):
                write(line)
        exempt = EXEMPT.keys() - self.tests.keys()
        write(f"{len(self.tests)} of {len(self.codes)} codes were provoked end to end, and {len(exempt)} are exempt")
        if self.every and self.missing:
            write(f"FAILED: no passing test provoked {', '.join(self.missing)}", red=True)
            write("tests/support/provoked.py says what counts")
