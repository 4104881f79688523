"""The task's cohort, and the starter cohorts that protect the rest."""

import statistics
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from pytest_qlora.cli._init.draft import Draft
from pytest_qlora.cli._init.files import seen_from
from pytest_qlora.core.errors import BadInput
from pytest_qlora.core.recipe.sources import RowSource
from pytest_qlora.core.rows import Row
from pytest_qlora.core.text import count, nearest
from pytest_qlora.core.usercode import locate
from pytest_qlora.data.reader import read_rows
from pytest_qlora.measure.scorers import BUILT_IN, LIKELIHOOD, NEED_A_REFERENCE
from pytest_qlora.starters import starters

TASK = "task"
ADD_THE_TASK = (
    f'add held-out rows of the task to qlora.toml, as [cohorts.{TASK}] with data = "FILE"; '
    "without them nothing shows a gain"
)
_FOLDER = "fixtures/cohorts"
_BY_DEFAULT = ("refusal", "knowledge", "language")
_LIKELIHOOD_TOKENS = 12
_LABEL_WORDS = 5
"""Up to this length an answer can be expected word for word."""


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
    if scorer is None:
        scorer = "exact" if statistics.median(len(text.split()) for text in references) <= _LABEL_WORDS else "rouge_l"
    table["scorer"] = _scorer(draft, scorer)
    if references:  # A token is seldom under two bytes long, and the answer needs room to stop.
        table["max_new_tokens"] = min(512, max(len(text.encode()) for text in references) // 2 + 4)
    cohorts[TASK] = table
    draft.notes.append(f'The task has {count(len(rows), "row")}, scored by "{table["scorer"]}".')


def set_training_rows(draft: Draft, file: str, source: RowSource) -> None:
    draft.tables["data"] = _rows_table(draft, "train", file, source)[1]


def set_starters(draft: Draft, chosen: Sequence[str]) -> dict[str, Any]:
    """Copies them all. Returns the tables of those that were not chosen, to be offered in the recipe."""
    known = {starter.name: starter for starter in starters()}
    for name in set(chosen) - {*known, "all"}:
        hint = nearest(name, known) or f"; use {', '.join(known)} or all"
        raise BadInput(f'--starter: there is no starter cohort "{name}"{hint}')
    draft.files |= {f"{_FOLDER}/{starter.file.name}": starter.file.read_bytes() for starter in known.values()}
    tables, cohorts = {name: starter.table(_FOLDER) for name, starter in known.items()}, draft.tables["cohorts"]
    if chosen:
        cohorts |= {name: table for name, table in tables.items() if name in chosen or "all" in chosen}
    else:
        # A starter's own scorer needs a base that passes it, or the control has nothing to break. This one does not.
        for name in _BY_DEFAULT:
            cohorts[name] = {"data": tables[name]["data"], "scorer": LIKELIHOOD, "max_new_tokens": _LIKELIHOOD_TOKENS}
        draft.notes.append(
            f"The starter cohorts {', '.join(_BY_DEFAULT)} are protected: the base's own answers must stay likely. "
            "qlora.toml offers the others."
        )
    return {name: table for name, table in tables.items() if name not in cohorts}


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
