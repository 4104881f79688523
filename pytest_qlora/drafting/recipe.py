"""The tables that follow from the options of `qlora init` and `qlora compare`."""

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
from pytest_qlora.drafting.adapter import set_adapter, set_base_of, set_quantization_of
from pytest_qlora.drafting.base import quantization, set_base
from pytest_qlora.drafting.draft import Draft
from pytest_qlora.drafting.task import set_task, set_training_rows

_QUANTIZATIONS = ("nf4", "fp4", "int8", "none")
_TEMPLATE = ["config.json", "tokenizer_config.json", "chat_template.*"]


@dataclass(frozen=True)
class Given:
    task: str | None
    scorer: str | None
    train: str | None
    source: RowSource
    base: str | None
    """A folder, or ID[@REVISION]."""
    quantization: str | None


def draft_tables(draft: Draft, adapter: Path, given: Given) -> None:
    """All that it takes to score a finished adapter on its task."""
    folder = set_adapter(draft, adapter)
    trained = set_training_rows(draft, given.train, given.source) if given.train else []
    set_task(draft, given.task, given.scorer, given.source, trained)
    set_model(draft, folder, given)


def set_model(draft: Draft, adapter: Path | None, given: Given) -> None:
    """The base and its quantization: as the options say, else as the draft has them, else as the adapter records."""
    if given.quantization not in (None, *_QUANTIZATIONS):
        raise BadInput(f"the quantization is one of {', '.join(_QUANTIZATIONS)}, not {given.quantization!r}")
    if base := given.base:
        name, _, revision = base.partition("@") if not Path(base).exists() else (base, "", "")
        set_base(draft, name, revision or None, [Path.cwd()])
    elif adapter and "model" not in draft.tables.get("base", {}):
        set_base_of(draft, adapter)
    _pin_the_date(draft, adapter)
    if given.quantization:
        draft.tables["quantization"] = quantization(given.quantization)
    elif adapter and "quantization" not in draft.tables:
        set_quantization_of(draft, adapter)


def _pin_the_date(draft: Draft, adapter: Path | None) -> None:
    base = draft.tables.setdefault("base", {})
    own = adapter if adapter and has_tokenizer(adapter) else None
    with suppress(BadInput, KeyError):  # A base that is out of reach has been reported.
        local = Path(os.path.normpath(draft.folder.resolve() / base["model"]))
        folder = own or (local if local.is_dir() else download(base["model"], base["revision"], _TEMPLATE, what="base"))
        if reads_the_clock(chat_template_of(folder)):
            base["template_date"] = date.today().isoformat()
            draft.notes.append("The chat template writes the date, so [base] template_date holds it at today's.")
