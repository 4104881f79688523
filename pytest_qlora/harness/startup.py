"""What a run of contracts does first: it withdraws the last run's receipt, and notes what the project's code reads."""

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
from pytest_qlora.harness.state import is_gate, only_lists, option
from pytest_qlora.report import html

_TRACKER = pytest.StashKey[Tracker]()


@contextmanager
def begin_early(config: pytest.Config, recipe: Path | None, *, has_contracts: bool) -> Iterator[None]:
    """Around the loading of conftest.py. If that fails, nothing shows that the run was not one of contracts."""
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
    """The last run's receipt must not pass for this one's if this one dies. A dated copy of it stays."""
    if only_lists(config):
        return
    path, usual = receipt_path(config, root), root / OUTPUT_FOLDER / RECEIPT
    report, rows = html.beside(path), publishing.rows_beside(path)
    try:
        ours = {path: is_receipt(path), report: html.is_report(report), rows: publishing.is_table_of_rows(rows)}
        for file in (*filter(ours.get, ours), envelope_beside(path), *[root / LAST_RUN] * (path == usual)):
            if os.path.lexists(file):
                file.unlink(missing_ok=True)
        if path != usual and usual.exists() and not os.environ.get("QLORA_RERUN"):
            write_atomically(root / LAST_RUN, str(path))
    except OSError as error:
        raise pytest.UsageError(f"the last run's receipt cannot be withdrawn: {explain(error)}") from None


def tracker_of(config: pytest.Config, root: Path) -> Tracker:
    """It runs from the first call to the end of the run, and starts with the modules that are loaded by then."""
    if _TRACKER not in config.stash:
        tracker = config.stash[_TRACKER] = Tracker(root)
        for module in (*sys.modules.copy().values(), *config.pluginmanager.get_plugins()):
            file = getattr(module, "__dict__", {}).get("__file__")
            if isinstance(file, str) and file.startswith(f"{root}{os.sep}"):
                tracker.note(Path(file))
        tracker.start()
        config.add_cleanup(tracker.stop)
    return config.stash[_TRACKER]
