"""Drafting the project that `qlora init` writes: the example, or a gate for the user's own adapter or config."""

from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import tomlkit

from pytest_qlora.core.errors import BadInput
from pytest_qlora.core.recipe.sources import Columns, RowSource
from pytest_qlora.data.reader import read_rows
from pytest_qlora.drafting.adapter import set_adapter
from pytest_qlora.drafting.base import NoSuchBase, set_base
from pytest_qlora.drafting.configs import carry_over
from pytest_qlora.drafting.contracts import Limits, add_contract_files, set_contracts
from pytest_qlora.drafting.draft import Draft
from pytest_qlora.drafting.files import GITIGNORE, RECIPE, example_files, recipe_text
from pytest_qlora.drafting.options import DraftOptions, set_model
from pytest_qlora.drafting.starters import set_starters, training_rows_of_config
from pytest_qlora.drafting.task import set_task, set_training_rows


def example_project(folder: Path, limits: Limits, *, single_purpose: bool) -> Draft:
    """Draft a copy of the example project, without the contracts that it waives."""
    draft = Draft(folder, files=example_files(RECIPE, "conftest.py", "fixtures", "training") | GITIGNORE)
    recipe: Any = tomlkit.parse(draft.files[RECIPE].decode())
    chosen = add_contract_files(draft, recipe, limits, has_task=True, single_purpose=single_purpose)
    recipe["gate"]["require"] = tomlkit.item(chosen).multiline(True)
    del recipe["gate"]["waive"]
    if single_purpose:
        recipe["gate"]["single_purpose"] = True
    draft.files[RECIPE] = tomlkit.dumps(recipe).encode()
    return draft


def draft_project(
    folder: Path,
    adapter: Path | None,
    config: Path | None,
    options: DraftOptions,
    starters: Sequence[str],
    limits: Limits,
    *,
    single_purpose: bool,
) -> Draft:
    """Draft a project for the user's finished adapter, another trainer's config, or both."""
    draft = Draft(folder, files=example_files("conftest.py") | GITIGNORE)
    adapter_folder = set_adapter(draft, adapter) if adapter else None
    base_of_config = carry_over(draft, config) if config else None
    trained = (
        set_training_rows(draft, options.train, options.source) if options.train else training_rows_of_config(draft)
    )
    set_task(draft, options.task, options.scorer, _task_source(draft, options), trained)
    offered = set_starters(draft, starters, trained, single_purpose=single_purpose)
    if not adapter_folder and "data" not in draft.tables:
        draft.to_do.append('Add the training rows, as [data] with train = "FILE". (`--train FILE` does that.)')
    elif "data" not in draft.tables:
        draft.notes.append("Without `--train FILE`, nothing checks that the task's rows were not trained on.")
    set_contracts(draft, limits, single_purpose=single_purpose)

    # The base is set last, so that the Hub is contacted only after everything else has proved valid.
    if config and base_of_config and not options.base:
        _set_base_of_config(draft, *base_of_config, config)
    elif not (options.base or adapter_folder):
        raise BadInput(f"{config} names no base; give its Hub id or folder with --base")
    set_model(draft, adapter_folder, options)
    draft.files[RECIPE] = recipe_text(draft, offered).encode()
    return draft


def _task_source(draft: Draft, options: DraftOptions) -> RowSource:
    """Return how to read the task's rows.

    Without `--column`, they are read with the column mapping of the config's training rows, if that gives every row an
    answer.
    """
    if options.task and not options.source.columns and (columns := draft.tables.get("data", {}).get("columns")):
        with suppress(BadInput, ValueError):
            source = options.source.model_copy(update={"columns": Columns.model_validate(columns)})
            if all(row.answered for row in read_rows(options.task, Path.cwd(), source)):
                return source
    return options.source


def _set_base_of_config(draft: Draft, name: str, revision: str | None, config: Path) -> None:
    try:
        set_base(draft, name, revision, [Path.cwd(), *config.absolute().parents])
    except NoSuchBase as error:  # The project is still written, since the rest of the config is useful.
        draft.tables["base"]["model"] = name
        draft.to_do.append(f"Set [base] model to a Hub id or a folder: {error}.")
