"""Choosing the mode (the `chat_template_kwargs`) in which a recipe's model is trained and prompted."""

import re
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

from pytest_qlora.core.rows import Row
from pytest_qlora.core.text import nearest
from pytest_qlora.data.adapter_files import Adapter, read_adapter
from pytest_qlora.data.base_files import has_tokenizer
from pytest_qlora.data.model_folder import chat_template_of
from pytest_qlora.data.modes import thinking_words
from pytest_qlora.lab.evidence import Mode, ModeJob

if TYPE_CHECKING:
    from pytest_qlora.lab.lab import Lab


_SAMPLE_ROWS = 50
"""About this many rows are rendered to find out which mode they are written in."""


def mode_of(lab: "Lab") -> Mode | None:
    """Return the mode that the recipe gives, or else that all rows give, or else that fits the rows' text.

    Return None if the recipe gives no mode and the chat template has only one.
    """
    recipe = lab.recipe
    for table in (recipe.base, recipe.data):
        if table and table.chat_template_kwargs is not None:
            return Mode(chat_template_kwargs=table.chat_template_kwargs, given_by="recipe")
    adapter, template = _template(lab)
    if not (words := thinking_words(template)):
        return None
    rows = _trained_rows(lab)
    first = rows[0].chat_template_kwargs if rows else {}
    agreed = {
        word: first[word]
        for word in words
        if word in first and all(row.chat_template_kwargs.get(word) == first[word] for row in rows)
    }
    if agreed:
        return Mode(chat_template_kwargs=agreed, given_by="rows")
    without_mode = [row for row in rows if row.answered and row.chat_template_kwargs.keys().isdisjoint(words)]
    job = ModeJob(
        label="choosing the chat template's mode",
        model=lab.without_weights("cpu", "float32"),
        adapter=adapter and adapter.pinned,
        chat_template=template,
        rows=[
            row.model_copy(update={"columns": {}}) for row in without_mode[:: max(1, len(without_mode) // _SAMPLE_ROWS)]
        ],
    )
    return lab.workers.measure(job).mode


def _trained_rows(lab: "Lab") -> list[Row]:
    """Return the training rows or, if the recipe has none, the task's rows without the mode of the task's table."""
    if lab.recipe.data:
        return lab.training_rows
    table = lab.recipe.row_cohorts.get(lab.recipe.task or "")
    return lab.rows(table.data, table.model_copy(update={"chat_template_kwargs": None})) if table else []


def _template(lab: "Lab") -> tuple[Adapter | None, str]:
    """Return the recipe's adapter, if it names one, and the chat template that will be served. Needs no weights."""
    recipe = lab.recipe
    adapter = read_adapter(recipe.path(recipe.adapter.path)) if recipe.adapter else None
    if adapter and has_tokenizer(adapter.path):
        return adapter, chat_template_of(adapter.path)
    own = None if adapter else (recipe.training or {}).get("chat_template_path")
    return adapter, lab.read_input(own) if own else chat_template_of(lab.find_base(weights=False))


def mode_problems(lab: "Lab") -> Iterator[str]:
    """Yield a problem for each key of `chat_template_kwargs` that the chat template never reads.

    A template ignores unknown variables, so a misspelt key would otherwise go unnoticed.
    """
    recipe = lab.recipe
    tables: dict[str, Any] = {name: getattr(recipe, name) for name in ("base", "data", "judge", "review")}
    tables |= {f"cohorts.{name}": table for name, table in recipe.cohorts.items()}
    given = [(name, key) for name, table in tables.items() if table for key in table.chat_template_kwargs or ()]
    words = set(re.findall(r"\w+", _template(lab)[1])) if given else set()
    for name, key in given:
        if key not in words:
            yield f'{name}.chat_template_kwargs: the chat template never reads "{key}"{nearest(key, words)}'
