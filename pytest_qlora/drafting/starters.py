"""Adding the starter cohorts to a draft. They protect what the base can do apart from the task."""

import os
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from pytest_qlora.core.errors import BadInput
from pytest_qlora.core.recipe.sources import DataTable, RowSource
from pytest_qlora.core.rows import Row
from pytest_qlora.core.text import count, nearest
from pytest_qlora.data.questions import Asked
from pytest_qlora.data.reader import read_rows
from pytest_qlora.drafting.draft import Draft
from pytest_qlora.subjects.quality.starters import starters

_FOLDER = "fixtures/cohorts"


def training_rows_of_config(draft: Draft) -> list[Row]:
    """Return the training rows that were carried over from a config, if they are in a valid local file.

    Otherwise return no rows: the gate will report a bad file, and a Hub data set is not downloaded here.
    """
    with suppress(BadInput, ValueError):
        table = DataTable.model_validate(draft.tables.get("data", {}))
        if (file := Path(os.path.normpath(draft.folder / table.train))).is_file():
            return read_rows(str(file), Path.cwd(), table)
    return []


def set_starters(
    draft: Draft, chosen: Sequence[str], trained: Sequence[Row], *, single_purpose: bool
) -> dict[str, Any]:
    """Copy the file of every starter, and add the `chosen` ones to `[cohorts]`. An empty `chosen` means all.

    Return the tables of the other starters, which the recipe offers as comments.
    """
    known = {starter.name: starter for starter in starters()}
    for name in set(chosen) - {*known, "all"}:
        hint = nearest(name, known) or f"; use {', '.join(known)} or all"
        raise BadInput(f'--starter: there is no starter cohort "{name}"{hint}')
    _copy_without_trained_rows([starter.file for starter in known.values()], trained, draft)
    tables, cohorts = {name: starter.table(_FOLDER) for name, starter in known.items()}, draft.tables["cohorts"]
    protected = [name for name in tables if not chosen or name in chosen or "all" in chosen]
    cohorts |= {name: tables[name] for name in protected}
    draft.notes.append(
        f"{'Measured' if single_purpose else 'Protected'} by comparing the answers of base and adapter: "
        f"{', '.join(protected)}, and the habits. The gate leaves out a starter that the base itself fails."
    )
    return {name: table for name, table in tables.items() if name not in cohorts}


def _copy_without_trained_rows(files: Sequence[Path], trained: Sequence[Row], draft: Draft) -> None:
    """Add the starters' files to the draft, without the rows whose question is also in the training rows.

    A general training set often has common questions, such as the capital of France. A row that we supply must not be
    reported as leakage in the user's data.
    """
    questions, left_out = Asked(trained), 0
    for file in files:
        seen = {row.line for row in read_rows(file.name, file.parent, RowSource()) if row in questions}
        lines = enumerate(file.read_bytes().splitlines(keepends=True), start=1)
        draft.files[f"{_FOLDER}/{file.name}"] = b"".join(line for number, line in lines if number not in seen)
        left_out += len(seen)
    if left_out:
        draft.notes.append(f"Left out {count(left_out, 'starter row')} with the same question as a training row.")
