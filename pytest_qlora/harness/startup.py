"""The first steps of a run of contracts: withdraw the last receipt, and track the files that the project reads."""

import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import pytest

from pytest_qlora.core.errors import explain
from pytest_qlora.core.files import write_atomically
from pytest_qlora.core.paths import LAST_RUN, OUTPUT_FOLDER
from pytest_qlora.core.tracking import Tracker
from pytest_qlora.gate.reading import RECEIPT, envelope_beside
from pytest_qlora.gate.receipt import is_receipt
from pytest_qlora.harness import publishing
from pytest_qlora.harness.state import is_gate, option, runs_no_tests
from pytest_qlora.report import html

_TRACKER = pytest.StashKey[Tracker]()


@contextmanager
def early_startup(config: pytest.Config, recipe: Path | None, *, has_contracts: bool) -> Iterator[None]:
    """Wrap the loading of conftest.py. If this looks like a run of contracts, withdraw the receipt and track files.

    If loading fails, the receipt is withdrawn in any case, because the run may have been meant to judge contracts.
    """
    root = recipe.resolve().parent if recipe else config.invocation_params.dir
    if has_contracts or is_gate(config) or option(config, "qlora_adapter") or option(config, "qlora_receipt"):
        withdraw_receipt(config, root)
        tracker_of(config, root)
    try:
        yield
    except BaseException:
        withdraw_receipt(config, root)
        raise


def receipt_path(config: pytest.Config, root: Path) -> Path:
    given = option(config, "qlora_receipt")
    return Path(config.invocation_params.dir / given if given else root / OUTPUT_FOLDER / RECEIPT)


def withdraw_receipt(config: pytest.Config, root: Path) -> None:
    """Delete the last run's receipt, with its report, rows and signature. The dated copy in receipts/ stays.

    Otherwise, if this run died, the old receipt could be taken for its result. When this run writes its receipt to
    another path, that path is noted, so that `qlora promote` does not pick the older default receipt.
    """
    if runs_no_tests(config):
        return
    path, default_path = receipt_path(config, root), root / OUTPUT_FOLDER / RECEIPT
    report, rows = html.beside(path), publishing.rows_beside(path)
    try:
        is_ours = {path: is_receipt(path), report: html.is_report(report), rows: publishing.is_table_of_rows(rows)}
        for file in (*filter(is_ours.get, is_ours), envelope_beside(path), *[root / LAST_RUN] * (path == default_path)):
            if os.path.lexists(file):
                file.unlink(missing_ok=True)
        if path != default_path and default_path.exists() and not os.environ.get("QLORA_RERUN"):
            write_atomically(root / LAST_RUN, str(path))
    except OSError as error:
        raise pytest.UsageError(f"the last run's receipt cannot be withdrawn: {explain(error)}") from None


def tracker_of(config: pytest.Config, root: Path) -> Tracker:
    """Return the run's file tracker, starting it on the first call. It runs until the run ends.

    The project's modules that are already imported at the first call are recorded too.
    """
    if _TRACKER not in config.stash:
        tracker = config.stash[_TRACKER] = Tracker(root)
        for module in (*sys.modules.copy().values(), *config.pluginmanager.get_plugins()):
            file = getattr(module, "__dict__", {}).get("__file__")
            if isinstance(file, str) and file.startswith(f"{root}{os.sep}"):
                tracker.note(Path(file))
        tracker.start()
        config.add_cleanup(tracker.stop)
    return config.stash[_TRACKER]
