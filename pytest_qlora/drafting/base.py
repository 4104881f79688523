"""Drafting `[base]`: turning a model name that a trainer recorded into a local folder or a pinned Hub commit."""

import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from pytest_qlora.core.errors import BadInput
from pytest_qlora.core.text import excerpt
from pytest_qlora.data.adapter_folder import is_path
from pytest_qlora.data.base_files import download, is_commit
from pytest_qlora.data.model_folder import read_settings
from pytest_qlora.drafting.draft import Draft, path_in_recipe

_QUANTIZED_SUFFIX = re.compile(
    r"(-unsloth)?[-_](bnb[-_])?(?P<bits>[48])bit$|[-_](AWQ|GPTQ([-_]Int[48])?)$", re.IGNORECASE
)
_HUB_CACHE_PATH = re.compile(r"models--(?P<repo>[\w.-]+)[/\\]snapshots[/\\](?P<commit>[0-9a-f]{40})[/\\]?$")


class NoSuchBase(BadInput):
    """No base is named, or it is named by a path that is not a model folder on this machine."""


def quantization(kind: str, *, double: bool = True) -> dict[str, Any] | None:
    """Return the `[quantization]` table for "nf4", "fp4" or "int8", or None for "none"."""
    if kind in ("int8", "none"):
        return {"load_in_8bit": True} if kind == "int8" else None
    return {"load_in_4bit": True, "bnb_4bit_quant_type": kind, "bnb_4bit_use_double_quant": double}


def quantization_from_saved(settings: dict[str, Any]) -> dict[str, Any] | None:
    """Return the `[quantization]` table for the settings of a saved BitsAndBytesConfig."""
    if settings.get("load_in_4bit"):
        kind, double = settings.get("bnb_4bit_quant_type") or "fp4", settings.get("bnb_4bit_use_double_quant")
        return quantization(kind, double=bool(double))
    return quantization("int8" if settings.get("load_in_8bit") else "none")


def set_base(draft: Draft, name: str, revision: str | None, search_from: Sequence[Path]) -> None:
    """Set `[base]` to a local folder, or to a Hub id with its commit.

    A relative path is tried from each folder in `search_from`. If `name` is a pre-quantized copy on the Hub, such as
    `…-bnb-4bit`, the original becomes the base and `[quantization]` is set to match the copy.
    """
    if cached := _HUB_CACHE_PATH.search(name):
        name, revision = cached["repo"].replace("--", "/"), cached["commit"]
    base = draft.tables.setdefault("base", {})
    places = (start / Path(name).expanduser() for start in search_from)
    if folder := next((place for place in places if (place / "config.json").is_file()), None):
        base["model"] = path_in_recipe(draft.folder, folder)
        config = read_settings(folder / "config.json")
        _refuse_unless_causal(name, config)
        if config.get("quantization_config"):
            draft.tables["quantization"] = None
            draft.notes.append("The base's folder is stored quantized, so the recipe has no [quantization].")
        return
    if is_path(name):
        raise NoSuchBase(f"the base {excerpt(name)} is not a model folder on this machine")

    commit, config, problem = _look_up(name, revision)
    _refuse_unless_causal(name, config)
    if original := _original_of(name, config):
        _quantize_like(draft, name, config)
        draft.assumed.append(f"{name} is a pre-quantized copy, so the base is its original, {original}.")
        name, revision = original, None
        commit, _, problem = _look_up(name, None)
    base["model"] = name
    if commit is None:
        draft.unpinned = problem
        draft.to_do.append(f"Set [base] revision to the base's 40-character commit. It could not be pinned: {problem}.")
        return
    base["revision"] = commit
    if commit != revision:
        draft.notes.append(
            f"{name} is pinned to {commit[:12]}, the commit that {revision or 'main'} points to today. "
            "If the training used an older commit, put that in [base] revision."
        )


def _refuse_unless_causal(name: str, config: dict[str, Any]) -> None:
    kind = str((config.get("architectures") or [""])[0])
    if config.get("is_encoder_decoder") or re.search(r"For(MaskedLM|\w+Classification|QuestionAnswering)$", kind):
        raise BadInput(
            f"the base {excerpt(name)} is a {kind or 'encoder-decoder'}; only causal language models can be judged"
        )


def _look_up(name: str, revision: str | None) -> tuple[str | None, dict[str, Any], str]:
    """Ask the Hub for a model. Return its commit, its `config.json`, and the error message if that failed."""
    from huggingface_hub.utils import disable_progress_bars

    try:
        with disable_progress_bars():
            folder = download(name, revision, ["config.json"], what="base")
        return folder.name, read_settings(folder / "config.json"), ""
    except BadInput as error:
        return revision if is_commit(revision) else None, {}, str(error)


def _original_of(name: str, config: dict[str, Any]) -> str | None:
    """Return the Hub id of the original if `name` is a pre-quantized copy. Return None if not, or if it is unknown."""
    stored = config.get("quantization_config") or {}
    by_bitsandbytes = stored.get("load_in_4bit") or stored.get("load_in_8bit")
    if not (_QUANTIZED_SUFFIX.search(name) or by_bitsandbytes) or (config and not stored):
        return None
    # Older versions of transformers record what a model was loaded from. Without that record, rely on the custom of
    # publishing the original under the same name without the suffix.
    source = config.get("_name_or_path")
    if isinstance(source, str) and "/" in source and source != name and not is_path(source):
        return _QUANTIZED_SUFFIX.sub("", source)
    return _QUANTIZED_SUFFIX.sub("", name) if _QUANTIZED_SUFFIX.search(name) else None


def _quantize_like(draft: Draft, copy: str, config: dict[str, Any]) -> None:
    """Set `[quantization]` as close to that of a pre-quantized copy as bitsandbytes allows."""
    suffix, stored = _QUANTIZED_SUFFIX.search(copy), config.get("quantization_config") or {}
    if table := quantization_from_saved(stored):
        draft.tables["quantization"] = table
    elif not stored and suffix and suffix["bits"]:
        draft.tables["quantization"] = quantization("nf4" if suffix["bits"] == "4" else "int8")
    else:
        draft.tables["quantization"] = quantization("nf4")
        draft.notes.append(f"bitsandbytes cannot reproduce the quantization of {copy}, so NF4 is used instead.")
    if "-unsloth-" in copy.lower():
        draft.notes.append(f"{copy} leaves some layers in 16 bits, but the recipe quantizes them all.")
