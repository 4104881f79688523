"""The functions that notebooks and scripts call. Their imports are lazy, so that importing the package is cheap."""

import os
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from pytest_qlora.comparing.comparison import Comparison
    from pytest_qlora.report.html import ReceiptRows

AnyPath = str | os.PathLike[str]


def compare(
    *adapters: AnyPath | Iterable[AnyPath],
    task: AnyPath,
    against: AnyPath | Iterable[AnyPath] | None = None,
    few_shot: int | None = None,
    instructions: str | None = None,
    train: AnyPath | None = None,
    scorer: str | None = None,
    base: AnyPath | None = None,
    quantization: str | None = None,
    columns: Mapping[str, str] | None = None,
    system: str | None = None,
    encoding: str | None = None,
) -> "Comparison":
    """Score adapters, or a trainer's checkpoints, on the rows of `task`, as `qlora compare` does."""
    from pytest_qlora.comparing.measuring import Baselines, rank
    from pytest_qlora.drafting.draft import row_source
    from pytest_qlora.drafting.options import DraftOptions

    given = DraftOptions(
        task=os.fspath(task),
        scorer=scorer,
        train=os.fspath(train) if train else None,
        source=row_source(columns or {}, system, encoding),
        base=os.fspath(base) if base else None,
        quantization=quantization,
    )
    folders = [Path(path) for each in adapters for path in _paths(each)]
    return rank(folders, given, Baselines(_paths(against or ()), few_shot, instructions))


def load_receipt(path: AnyPath = "qlora-out/receipt.json") -> "ReceiptRows":
    """Verify a receipt, and return its scored rows as a list of dicts that also has `decision` and `cohorts`."""
    from pytest_qlora.gate.verification import sound_receipt
    from pytest_qlora.report.html import ReceiptRows

    return ReceiptRows(sound_receipt(Path(path).expanduser()))


def read_recipe(path: AnyPath = "qlora.toml") -> dict[str, Any]:
    """Return a recipe's tables as plain, unvalidated data, for example to parametrize a contract."""
    from pytest_qlora.core.recipe import read_tables

    return read_tables(Path(path).expanduser())


def _paths(given: AnyPath | Iterable[AnyPath]) -> list[str]:
    return [os.fspath(given)] if isinstance(given, str | os.PathLike) else [os.fspath(path) for path in given]
