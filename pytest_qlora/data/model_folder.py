"""Reading the config, generation config and chat template in a model's or an adapter's folder."""

from pathlib import Path
from typing import Any

from pytest_qlora.core import limits
from pytest_qlora.core.errors import BadInput

_CHANGES_GREEDY_OUTPUT = {"repetition_penalty": 1, "no_repeat_ngram_size": 0, "num_beams": 1, "min_new_tokens": 0}
"""The generation settings that change greedy output, each with the value at which it has no effect."""


def read_settings(file: Path) -> dict[str, Any]:
    """Read a file that contains a JSON object. Return an empty dict if there is no such file."""
    if not file.is_file():
        return {}
    raw = limits.read_bytes(file, limits.GENERATED)
    if raw.startswith(b"version https://git-lfs"):
        raise BadInput(f"{file.name} is a Git LFS pointer, not the file itself; run `git lfs pull`")
    try:
        settings = limits.parse_json(raw)
    except ValueError as error:
        raise BadInput(f"{file.name} is cut short or is not JSON: {error}") from None
    if not isinstance(settings, dict):
        raise BadInput(f"{file.name} is not a JSON object")
    for key, kind in (("text_config", dict), ("architectures", list)):
        if settings.get(key) and not isinstance(settings[key], kind):
            raise BadInput(f"{file.name}: {key} is not a JSON {'object' if kind is dict else 'list'}")
    return settings


def declared_stop_tokens(folder: Path) -> list[int]:
    """Return the tokens at which plain `generate` stops: the generation config's or, without one, the config's."""
    file = folder / "generation_config.json"
    return end_tokens(file if file.is_file() else folder / "config.json")


def end_tokens(file: Path) -> list[int]:
    """Return the `eos_token_id` values of a config or a generation config."""
    settings = read_settings(file)
    ids = settings.get("eos_token_id")
    if ids is None:
        ids = (settings.get("text_config") or {}).get("eos_token_id")
    return [token for token in (ids if isinstance(ids, list) else [ids]) if isinstance(token, int)]


def unjudged_settings(folder: Path) -> dict[str, Any]:
    """Return the generation config's settings that would change a greedy answer. Judging never applies them."""
    settings = read_settings(folder / "generation_config.json")
    return {
        key: settings[key]
        for key, neutral in _CHANGES_GREEDY_OUTPUT.items()
        if (settings.get(key) or neutral) != neutral
    }


def positions_of(folder: Path) -> int | None:
    """Return the model's context length in tokens, or None if its config does not give one."""
    config = read_settings(folder / "config.json")
    config |= config.get("text_config") or {}
    found = config.get("max_position_embeddings") or config.get("n_positions")
    return found if isinstance(found, int) else None


def is_stored_quantized(folder: Path) -> bool:
    return bool(read_settings(folder / "config.json").get("quantization_config"))


def multimodal_class(folder: Path) -> str | None:
    """Return the class that the config names if the model is more than a language model, and otherwise None."""
    config = read_settings(folder / "config.json")
    composite = any(isinstance(part, dict) and "model_type" in part for part in config.values())
    if composite or "text_config" in config or "vision_config" in config:
        return str((config.get("architectures") or [config.get("model_type")])[0])
    return None


def chat_template_of(folder: Path) -> str:
    """Return the default chat template, or "". Some multimodal models have it only in their processor's file."""
    if (file := folder / "chat_template.jinja").is_file():
        return limits.read_text(file)
    for name in ("tokenizer_config.json", "chat_template.json"):
        found = read_settings(folder / name).get("chat_template")
        if isinstance(found, list):
            try:
                found = {entry["name"]: entry["template"] for entry in found}.get("default")
            except (KeyError, TypeError):
                raise BadInput(f"{name}: each entry of chat_template needs a name and a template") from None
        if found:
            return str(found)
    return ""
