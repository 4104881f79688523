"""Drafting `[adapter]`, `[base]` and `[quantization]` from the files of a finished adapter."""

import re
from pathlib import Path
from typing import Any

from pytest_qlora.core import limits
from pytest_qlora.core.errors import BadInput
from pytest_qlora.core.text import excerpt
from pytest_qlora.data.adapter_files import CONFIG, MANIFEST, read_adapter
from pytest_qlora.data.adapter_folder import find_adapter, read_config
from pytest_qlora.data.model_folder import read_settings
from pytest_qlora.drafting.base import NoSuchBase, quantization, quantization_from_saved, set_base
from pytest_qlora.drafting.draft import Draft, path_in_recipe

_GIVE_THE_BASE = "give its Hub id or folder with --base"
_TASK_TYPES_WITH_A_HEAD = ("SEQ_CLS", "TOKEN_CLS", "QUESTION_ANS")
"""Adapters of these types bring their own output head. Any other type is harmless, since the base's class decides."""


def set_adapter(draft: Draft, given: Path) -> Path:
    """Set `[adapter]` and any mode that the adapter was packaged with. Return the adapter's folder.

    Raise BadInput if the contracts could not load the adapter.
    """
    folder = find_adapter(str(given.expanduser().absolute()), None)
    config, problems = read_config(folder)
    if problems:
        raise BadInput(f"{given}: {problems[0].message}")
    if (task := config.get("task_type")) in _TASK_TYPES_WITH_A_HEAD and config.get("modules_to_save"):
        raise BadInput(f"{given} has task_type {excerpt(str(task))}; only causal language models can be judged")
    read_adapter(folder)
    if mode := read_settings(folder / MANIFEST).get("chat_template_kwargs"):
        draft.tables["base"] = {"chat_template_kwargs": mode}
    draft.tables["adapter"] = {"path": path_in_recipe(draft.folder, folder)}
    return folder


def set_base_from_adapter(draft: Draft, folder: Path) -> None:
    """Set `[base]` to the model that the adapter's config names. Raise NoSuchBase if there is none to be found."""
    config, packaged = read_settings(folder / CONFIG), read_settings(folder / MANIFEST).get("base")
    name, revision = config.get("base_model_name_or_path"), config.get("revision")
    if not isinstance(name, str) or not name.strip():
        raise NoSuchBase(f"{CONFIG} names no base; {_GIVE_THE_BASE}")
    if isinstance(packaged, dict) and packaged.get("model") == name:
        revision = revision or packaged.get("revision")
    try:
        # A relative path starts at the folder where the trainer ran, which is usually a parent of its output.
        set_base(draft, name, revision if isinstance(revision, str) else None, [Path.cwd(), *folder.parents])
    except NoSuchBase as error:
        raise NoSuchBase(f"{error}; {_GIVE_THE_BASE}") from None


def set_quantization_from_adapter(draft: Draft, folder: Path) -> None:
    """Set `[quantization]` as the adapter's files record it, or assume NF4.

    PEFT's config does not record it. A package's manifest does, and so do the model cards of PEFT 0.4 to 0.6.
    """
    manifest, card = read_settings(folder / MANIFEST), _model_card_settings(folder / "README.md")
    if "quantization" in manifest:
        draft.tables["quantization"] = manifest["quantization"]
    elif "load_in_4bit" in card:
        draft.tables["quantization"] = quantization_from_saved(card)
        draft.notes.append("[quantization] follows the adapter's README.md.")
    else:
        draft.tables["quantization"] = quantization("nf4")
        draft.assumed.append(
            "The adapter does not record how its base was quantized, so 4-bit NF4 is assumed. "
            "--quantization sets how it will be served: fp4, int8, or none for a 16-bit base."
        )


def _model_card_settings(file: Path) -> dict[str, Any]:
    """Return the bitsandbytes settings that are listed in a PEFT model card."""
    text = limits.read_bytes(file, limits.TYPED).decode(errors="replace") if file.is_file() else ""
    found = re.findall(r"^- _?(load_in_[48]bit|bnb_4bit_\w+): (\w+)\s*$", text, re.MULTILINE)
    return {key: {"True": True, "False": False}.get(value, value) for key, value in found}
