"""From the name that a trainer recorded to a `[base]` that cannot move."""

import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from pytest_qlora.core.errors import BadInput
from pytest_qlora.core.text import excerpt
from pytest_qlora.data.adapter_folder import is_path
from pytest_qlora.data.base_files import download, is_commit
from pytest_qlora.data.model_folder import read_settings
from pytest_qlora.drafting.draft import Draft, seen_from

_TWIN = re.compile(r"(-unsloth)?[-_](bnb[-_])?(?P<bits>[48])bit$|[-_](AWQ|GPTQ([-_]Int[48])?)$", re.IGNORECASE)
_IN_A_CACHE = re.compile(r"models--(?P<repo>[\w.-]+)[/\\]snapshots[/\\](?P<commit>[0-9a-f]{40})[/\\]?$")


class NoSuchBase(BadInput):
    """The base is a folder of some other machine."""


def quantization(kind: str, *, double: bool = True) -> dict[str, Any] | None:
    """The `[quantization]` for nf4, fp4, int8 or none."""
    if kind in ("int8", "none"):
        return {"load_in_8bit": True} if kind == "int8" else None
    return {"load_in_4bit": True, "bnb_4bit_quant_type": kind, "bnb_4bit_use_double_quant": double}


def quantization_of(settings: dict[str, Any]) -> dict[str, Any] | None:
    """The same, from a BitsAndBytesConfig as it was saved."""
    if settings.get("load_in_4bit"):
        kind, double = settings.get("bnb_4bit_quant_type") or "fp4", settings.get("bnb_4bit_use_double_quant")
        return quantization(kind, double=bool(double))
    return quantization("int8" if settings.get("load_in_8bit") else "none")


def set_base(draft: Draft, name: str, revision: str | None, near: Sequence[Path]) -> None:
    """`near` holds the folders that a relative path may start from. A twin also settles `[quantization]`."""
    if cached := _IN_A_CACHE.search(name):
        name, revision = cached["repo"].replace("--", "/"), cached["commit"]
    base = draft.tables.setdefault("base", {})
    places = (start / Path(name).expanduser() for start in near)
    if folder := next((place for place in places if (place / "config.json").is_file()), None):
        base["model"] = seen_from(draft.folder, folder)
        config = read_settings(folder / "config.json")
        _refuse_unless_causal(name, config)
        if config.get("quantization_config"):
            draft.tables["quantization"] = None
            draft.notes.append("The base's folder is stored quantized, so the recipe has no [quantization].")
        return
    if is_path(name):
        raise NoSuchBase(f"the base {excerpt(name)} is no model folder on this machine")

    commit, config, trouble = _look_up(name, revision)
    _refuse_unless_causal(name, config)
    if original := _original_of(name, config):
        _quantize_like(draft, name, config)
        draft.assumed.append(f"{name} is a pre-quantized twin, so the base is its original, {original}.")
        name, revision = original, None
        commit, _, trouble = _look_up(name, None)
    base["model"] = name
    if commit is None:
        draft.unpinned = trouble
        draft.to_do.append(f"Set [base] revision to the base's 40-character commit. It could not be pinned: {trouble}.")
        return
    base["revision"] = commit
    if commit != revision:
        draft.notes.append(
            f"{name} is pinned to {commit[:12]}, which is its {revision or 'main'} today. "
            "If the training used an older commit, put that in [base] revision."
        )


def _refuse_unless_causal(name: str, config: dict[str, Any]) -> None:
    kind = str((config.get("architectures") or [""])[0])
    if config.get("is_encoder_decoder") or re.search(r"For(MaskedLM|\w+Classification|QuestionAnswering)$", kind):
        raise BadInput(
            f"the base {excerpt(name)} is a {kind or 'encoder-decoder'}; only causal language models can be judged"
        )


def _look_up(name: str, revision: str | None) -> tuple[str | None, dict[str, Any], str]:
    """The commit, its `config.json`, and why either is missing."""
    from huggingface_hub.utils import disable_progress_bars

    try:
        with disable_progress_bars():
            folder = download(name, revision, ["config.json"], what="base")
        return folder.name, read_settings(folder / "config.json"), ""
    except BadInput as error:
        return revision if is_commit(revision) else None, {}, str(error)


def _original_of(name: str, config: dict[str, Any]) -> str | None:
    stored = config.get("quantization_config") or {}
    by_bitsandbytes = stored.get("load_in_4bit") or stored.get("load_in_8bit")
    if not (_TWIN.search(name) or by_bitsandbytes) or (config and not stored):
        return None
    # transformers used to record what a model was loaded from. Otherwise publishers keep the two side by side.
    source = config.get("_name_or_path")
    if isinstance(source, str) and "/" in source and source != name and not is_path(source):
        return _TWIN.sub("", source)
    return _TWIN.sub("", name) if _TWIN.search(name) else None


def _quantize_like(draft: Draft, twin: str, config: dict[str, Any]) -> None:
    suffix, stored = _TWIN.search(twin), config.get("quantization_config") or {}
    if table := quantization_of(stored):
        draft.tables["quantization"] = table
    elif not stored and suffix and suffix["bits"]:
        draft.tables["quantization"] = quantization("nf4" if suffix["bits"] == "4" else "int8")
    else:
        draft.tables["quantization"] = quantization("nf4")
        draft.notes.append(f"bitsandbytes cannot repeat the quantization of {twin}; NF4 stands in for it.")
    if "-unsloth-" in twin.lower():
        draft.notes.append(f"{twin} leaves some layers in 16 bits, and the recipe quantizes them all.")
