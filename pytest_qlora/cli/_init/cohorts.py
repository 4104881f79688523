"""The task's cohort, and the starter cohorts that protect the rest."""

import os
import statistics
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from pytest_qlora.cli._init.draft import Draft
from pytest_qlora.cli._init.files import seen_from
from pytest_qlora.core.errors import BadInput
from pytest_qlora.core.recipe.sources import DataTable, RowSource
from pytest_qlora.core.rows import Row
from pytest_qlora.core.text import count, nearest
from pytest_qlora.core.usercode import locate
from pytest_qlora.data.reader import read_rows
from pytest_qlora.measure.scorers import BUILT_IN, NEED_A_REFERENCE, TOOL_CALLS
from pytest_qlora.starters import starters

TASK = "task"
ADD_THE_TASK = (
    f'add held-out rows of the task to qlora.toml, as [cohorts.{TASK}] with data = "FILE"; '
    "without them nothing shows a gain"
)
_FOLDER = "fixtures/cohorts"
_LABEL_WORDS = 5
"""Up to this length an answer can be expected word for word."""
_CALLING_SHARE = 0.10
"""With fewer rows that call a tool, the task is mostly words, which the scorer of calls does not compare."""


def set_task(draft: Draft, file: str | None, scorer: str | None, source: RowSource) -> None:
    cohorts = draft.tables.setdefault("cohorts", {})
    if file is None:
        draft.to_do.append(f"The decision will be HOLD until you {ADD_THE_TASK}. (`--task FILE` does that.)")
        return
    rows, table = _rows_table(draft, "data", file, source)
    references = [row.reference for row in rows if row.reference and row.reference.strip()]
    if len(references) < len(rows) and (scorer is None or scorer in NEED_A_REFERENCE):
        line = next(row.line for row in rows if not (row.reference or "").strip())
        raise BadInput(f"{file}, line {line}: no answer to compare with; add one, or choose a --scorer that needs none")
    if scorer is None and sum(bool(row.calls) for row in rows) >= _CALLING_SHARE * len(rows):
        scorer = TOOL_CALLS
    elif scorer is None:
        scorer = "exact" if statistics.median(len(text.split()) for text in references) <= _LABEL_WORDS else "rouge_l"
    table["scorer"] = _scorer(draft, scorer)
    cohorts[TASK] = table
    draft.notes.append(f'The task has {count(len(rows), "row")}, scored by "{table["scorer"]}".')


def set_training_rows(draft: Draft, file: str, source: RowSource) -> list[Row]:
    rows, draft.tables["data"] = _rows_table(draft, "train", file, source)
    return rows


def rows_of_the_config(draft: Draft) -> list[Row]:
    """Those of a local file. What is wrong with it is for the gate to say, and a Hub data set is not fetched here."""
    with suppress(BadInput, ValueError):
        table = DataTable.model_validate(draft.tables.get("data", {}))
        if (file := Path(os.path.normpath(draft.folder / table.train))).is_file():
            return read_rows(str(file), Path.cwd(), table)
    return []


def set_starters(draft: Draft, chosen: Sequence[str], trained: Sequence[Row]) -> dict[str, Any]:
    """Copies them all. Returns the tables of those that were not chosen, to be offered in the recipe."""
    known = {starter.name: starter for starter in starters()}
    for name in set(chosen) - {*known, "all"}:
        hint = nearest(name, known) or f"; use {', '.join(known)} or all"
        raise BadInput(f'--starter: there is no starter cohort "{name}"{hint}')
    _copy_unseen([starter.file for starter in known.values()], trained, draft)
    tables, cohorts = {name: starter.table(_FOLDER) for name, starter in known.items()}, draft.tables["cohorts"]
    protected = [name for name in tables if not chosen or name in chosen or "all" in chosen]
    cohorts |= {name: tables[name] for name in protected}
    draft.notes.append(
        f"Protected by what base and adapter say: {', '.join(protected)}, and the habits. "
        "The gate leaves out a starter that the base itself fails."
    )
    return {name: table for name, table in tables.items() if name not in cohorts}


def _copy_unseen(files: Sequence[Path], trained: Sequence[Row], draft: Draft) -> None:
    """Any general training set asks for the capital of France. A row of ours must not count as the user's leak."""
    questions, left_out = {question for row in trained for question in row.questions()}, 0
    for file in files:
        seen = {row.line for row in read_rows(file.name, file.parent, RowSource()) if row.is_among(questions)}
        lines = enumerate(file.read_bytes().splitlines(keepends=True), start=1)
        draft.files[f"{_FOLDER}/{file.name}"] = b"".join(line for number, line in lines if number not in seen)
        left_out += len(seen)
    if left_out:
        draft.notes.append(f"Left out {count(left_out, 'starter row')} that the training rows ask too.")


def _rows_table(draft: Draft, key: str, file: str, source: RowSource) -> tuple[list[Row], dict[str, Any]]:
    rows, path = read_rows(file, Path.cwd(), source), Path(file).expanduser()
    return rows, {key: seen_from(draft.folder, path) if path.exists() else file} | source.model_dump(exclude_none=True)


def _scorer(draft: Draft, scorer: str) -> str:
    if ":" in scorer or scorer.endswith(".py"):
        path, function = locate(scorer, Path.cwd())
        return f"{seen_from(draft.folder, path)}:{function}"
    if scorer not in BUILT_IN:
        hint = nearest(scorer, BUILT_IN) or f'; use {", ".join(BUILT_IN)} or "path.py:function"'
        raise BadInput(f'--scorer: unknown scorer "{scorer}"{hint}')
    return scorer
