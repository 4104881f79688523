"""The options that `qlora init` and `qlora compare` share, and the recipe tables that follow from them."""

import os
from contextlib import suppress
from dataclasses import dataclass
from datetime import date
from pathlib import Path

from pytest_qlora.core.errors import BadInput
from pytest_qlora.core.recipe.sources import RowSource
from pytest_qlora.data.base_files import download, has_tokenizer
from pytest_qlora.data.model_folder import chat_template_of
from pytest_qlora.data.templating import reads_the_clock
from pytest_qlora.drafting.adapter import set_adapter, set_base_from_adapter, set_quantization_from_adapter
from pytest_qlora.drafting.base import quantization, set_base
from pytest_qlora.drafting.draft import Draft
from pytest_qlora.drafting.task import set_task, set_training_rows

_QUANTIZATIONS = ("nf4", "fp4", "int8", "none")
_CHAT_TEMPLATE_FILES = ["config.json", "tokenizer_config.json", "chat_template.*"]


@dataclass(frozen=True)
class DraftOptions:
    """The user's options for the data and the model. None means that the option was not given."""

    task: str | None
    scorer: str | None
    train: str | None
    source: RowSource
    base: str | None
    """A folder, or a Hub id in the form ID[@REVISION]."""
    quantization: str | None


def draft_tables(draft: Draft, adapter: Path, options: DraftOptions) -> None:
    """Set every table that is needed to score a finished adapter on its task."""
    folder = set_adapter(draft, adapter)
    trained = set_training_rows(draft, options.train, options.source) if options.train else []
    set_task(draft, options.task, options.scorer, options.source, trained)
    set_model(draft, folder, options)


def set_model(draft: Draft, adapter: Path | None, options: DraftOptions) -> None:
    """Set `[base]` and `[quantization]`. An option wins over the draft, and the draft over the adapter's files."""
    if options.quantization not in (None, *_QUANTIZATIONS):
        raise BadInput(f"the quantization is one of {', '.join(_QUANTIZATIONS)}, not {options.quantization!r}")
    if base := options.base:
        name, _, revision = base.partition("@") if not Path(base).exists() else (base, "", "")
        set_base(draft, name, revision or None, [Path.cwd()])
    elif adapter and "model" not in draft.tables.get("base", {}):
        set_base_from_adapter(draft, adapter)
    _pin_template_date(draft, adapter)
    if options.quantization:
        draft.tables["quantization"] = quantization(options.quantization)
    elif adapter and "quantization" not in draft.tables:
        set_quantization_from_adapter(draft, adapter)


def _pin_template_date(draft: Draft, adapter: Path | None) -> None:
    """Set `[base] template_date` to today if the chat template puts the current date into prompts."""
    base = draft.tables.setdefault("base", {})
    tokenizer_folder = adapter if adapter and has_tokenizer(adapter) else None
    with suppress(BadInput, KeyError):  # A base that cannot be reached has already been reported.
        local = Path(os.path.normpath(draft.folder.resolve() / base["model"]))
        folder = tokenizer_folder or (
            local if local.is_dir() else download(base["model"], base["revision"], _CHAT_TEMPLATE_FILES, what="base")
        )
        if reads_the_clock(chat_template_of(folder)):
            base["template_date"] = date.today().isoformat()
            draft.notes.append("The chat template writes the date, so [base] template_date fixes it at today's date.")
