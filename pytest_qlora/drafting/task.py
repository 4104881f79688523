"""Drafting `[cohorts.task]` and `[data]` from the user's files of held-out rows and training rows."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from pytest_qlora.core.errors import BadInput
from pytest_qlora.core.recipe.sources import RowSource
from pytest_qlora.core.rows import Row
from pytest_qlora.core.text import count, excerpt, nearest
from pytest_qlora.core.usercode import locate
from pytest_qlora.data.reader import Reader
from pytest_qlora.drafting.draft import Draft, path_in_recipe
from pytest_qlora.subjects.quality.scorers.classes import classes_of, fitting_scorer
from pytest_qlora.subjects.quality.scorers.scoring import BUILT_IN, NEED_A_REFERENCE

TASK = "task"
ADD_THE_TASK = (
    f'add held-out rows of the task to qlora.toml, as [cohorts.{TASK}] with data = "FILE"; '
    "without them nothing shows a gain"
)


def set_task(draft: Draft, file: str | None, scorer: str | None, source: RowSource, trained: Sequence[Row]) -> None:
    """Set `[cohorts.task]`, with a scorer that suits the answers if none is given. Without a file, add a to-do."""
    cohorts = draft.tables.setdefault("cohorts", {})
    if file is None:
        draft.to_do.append(f"The decision will be HOLD until you {ADD_THE_TASK}. (`--task FILE` does that.)")
        return
    rows, table = _rows_table(draft, "data", file, source)
    unanswered = [row.line for row in rows if not (row.reference or "").strip()]
    if unanswered and (scorer is None or scorer in NEED_A_REFERENCE):
        raise BadInput(
            f"{file}, line {unanswered[0]}: no answer to compare with; add one, or choose a --scorer that needs none"
        )
    table["scorer"] = _scorer_in_recipe(draft, scorer or fitting_scorer(rows))
    note = f'The task has {count(len(rows), "row")}, scored by "{table["scorer"]}"'
    if classes := classes_of(table["scorer"], rows, trained):
        note += f", in {len({classes.of(row.reference or '') for row in rows} - {None}):,} classes"
        if classes.field:
            table["class_field"] = classes.field
            note += f" of the field {excerpt(classes.field)}"
    cohorts[TASK] = table
    draft.notes.append(f"{note}.")


def set_training_rows(draft: Draft, file: str, source: RowSource) -> list[Row]:
    """Set `[data]`, and return the rows of the file."""
    rows, draft.tables["data"] = _rows_table(draft, "train", file, source)
    return rows


def _rows_table(draft: Draft, key: str, file: str, source: RowSource) -> tuple[list[Row], dict[str, Any]]:
    """Read a data file. Return its rows, and a recipe table that names the file under `key`."""
    rows = list(reader := Reader(file, Path.cwd(), source))
    draft.assumed += [f"Note that {note}." for note in filter(None, [reader.unread_note])]
    part = f":{reader.part}" if reader.part else ""
    location = path_in_recipe(draft.folder, reader.path) + part if reader.path.exists() else file
    return rows, {key: location} | source.model_dump(exclude_none=True)


def _scorer_in_recipe(draft: Draft, scorer: str) -> str:
    """Validate a value of `--scorer`, and return it as the recipe should write it."""
    if ":" in scorer or scorer.endswith(".py"):
        path, function = locate(scorer, Path.cwd())
        return f"{path_in_recipe(draft.folder, path)}:{function}"
    if scorer not in BUILT_IN:
        hint = nearest(scorer, BUILT_IN) or f'; use {", ".join(BUILT_IN)} or "path.py:function"'
        raise BadInput(f'--scorer: unknown scorer "{scorer}"{hint}')
    return scorer
