"""A project for a fine-tune that began elsewhere."""

from dataclasses import dataclass
from pathlib import Path

from pytest_qlora.cli._init import adapter, cohorts
from pytest_qlora.cli._init.base import NoSuchBase, quantization, set_base
from pytest_qlora.cli._init.configs import carry_over
from pytest_qlora.cli._init.draft import Draft
from pytest_qlora.cli._init.files import IGNORED, RECIPE, template_files
from pytest_qlora.cli._init.recipe_text import recipe_text
from pytest_qlora.cli._init.roster import set_contracts
from pytest_qlora.core.errors import BadInput
from pytest_qlora.core.recipe.sources import RowSource


@dataclass(frozen=True)
class Options:
    """The command's options."""

    adapter: Path | None
    config: Path | None
    base: str | None
    quantization: str | None
    task: str | None
    scorer: str | None
    train: str | None
    starters: list[str]
    source: RowSource


def draft_project(folder: Path, options: Options) -> Draft:
    draft = Draft(folder, files=template_files("conftest.py") | IGNORED)
    finished = adapter.set_adapter(draft, options.adapter) if options.adapter else None
    named = carry_over(draft, options.config) if options.config else None
    cohorts.set_task(draft, options.task, options.scorer, options.source)
    if options.train:
        trained = cohorts.set_training_rows(draft, options.train, options.source)
    else:
        trained = cohorts.rows_of_the_config(draft)
    offered = cohorts.set_starters(draft, options.starters, trained)
    if not finished and "data" not in draft.tables:
        draft.to_do.append('Add the training rows, as [data] with train = "FILE". (`--train FILE` does that.)')
    elif "data" not in draft.tables:
        draft.notes.append("Without `--train FILE`, nothing checks that the task's rows were not trained on.")

    # Last, so that the Hub is asked only once the rest is known to be sound.
    if options.base:
        name, _, revision = options.base.partition("@") if not Path(options.base).exists() else (options.base, "", "")
        set_base(draft, name, revision or None, [Path.cwd()])
    elif options.config and named:
        _set_base_of_config(draft, *named, options.config)
    elif finished:
        adapter.set_base_of(draft, finished)
    else:
        raise BadInput(f"{options.config} names no base; give its Hub id or folder with --base")
    if options.quantization:
        draft.tables["quantization"] = quantization(options.quantization)
    elif finished and "quantization" not in draft.tables:
        adapter.set_quantization_of(draft, finished)

    set_contracts(draft)
    draft.files[RECIPE] = recipe_text(draft, offered).encode()
    return draft


def _set_base_of_config(draft: Draft, name: str, revision: str | None, config: Path) -> None:
    try:
        set_base(draft, name, revision, [Path.cwd(), *config.absolute().parents])
    except NoSuchBase as error:  # The rest of the config is still worth having.
        draft.tables["base"]["model"] = name
        draft.to_do.append(f"Set [base] model to a Hub id or a folder: {error}.")
