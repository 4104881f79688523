"""Which class of transformers a base is loaded as. A multimodal checkpoint fits several, each with other keys."""

import copy
from typing import Any

import torch
import transformers
from transformers import MODEL_FOR_CAUSAL_LM_MAPPING, MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING, AutoModelForCausalLM

_TEXT_PART = {r"^language_model\.": "", r"^model\.language_model\.": "model."}


def _text_config(config: Any) -> Any | None:
    """None unless the checkpoint holds more than a language model."""
    text = None if config.is_encoder_decoder else config.get_text_config()
    return None if text is config else text


def own_class(config: Any) -> Any:
    """The class that a server loads: the one that the config names."""
    if _text_config(config) is None:
        return AutoModelForCausalLM
    named = (getattr(transformers, name, None) for name in config.architectures or ())
    usual = MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING.get(type(config), AutoModelForCausalLM)
    return next((kind for kind in named if kind and kind.can_generate()), usual)


def text_classes(config: Any) -> list[Any]:
    """Those that hold a multimodal checkpoint's language model alone."""
    if (text := _text_config(config)) is None:
        return []
    found = (MODEL_FOR_CAUSAL_LM_MAPPING.get(type(part), None) for part in (config, text))
    return [kind for kind in dict.fromkeys(found) if kind and kind is not own_class(config)]


def class_and_options(config: Any, name: str | None) -> tuple[Any, dict[str, Any]]:
    """The class of that name, or else the checkpoint's own, and what its `from_pretrained` needs."""
    kind = next((kind for kind in text_classes(config) if kind.__name__ == name), None)
    if kind is None:
        return own_class(config), {}
    if kind is MODEL_FOR_CAUSAL_LM_MAPPING.get(type(config), None):
        return AutoModelForCausalLM, {}
    return kind, {"config": config.get_text_config(), "key_mapping": _TEXT_PART}


def hollow_model(config: Any, name: str | None, trust_remote_code: bool, **options: Any) -> Any:
    """The base in shapes only."""
    config = copy.deepcopy(config)
    kind, needed = class_and_options(config, name)
    with torch.device("meta"):
        if kind is AutoModelForCausalLM:
            return kind.from_config(config, trust_remote_code=trust_remote_code, **options)
        return kind._from_config(needed.get("config", config), **options)
