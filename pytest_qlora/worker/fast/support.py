"""Which models the fast path can take."""

from typing import Any

from peft.tuners.lora import LoraLayer
from peft.tuners.tuners_utils import BaseTunerLayer

ARCHITECTURES = ("gemma", "gpt2", "granite", "llama", "mistral", "olmo2", "phi3", "qwen2", "qwen3", "smollm3")
"""Plain causal attention, and nothing that depends on the data. A test holds each against `generate`."""


def obstacle(model: Any) -> str | None:
    """Why the model needs plain `generate`, if it does."""
    config = model.config
    if config.model_type not in ARCHITECTURES or not type(_bare(model)).__module__.startswith("transformers.models."):
        return f"the {config.model_type} architecture"
    if (getattr(config, "rope_parameters", None) or {}).get("rope_type") in ("dynamic", "longrope"):
        return "rotary positions that change with the length"
    if getattr(config, "reorder_and_upcast_attn", False):
        return "upcast attention"
    if getattr(model, "is_quantized", False) and not getattr(model, "is_loaded_in_4bit", False):
        return "a quantization other than 4-bit bitsandbytes"
    if any(getattr(adapter, "is_prompt_learning", False) for adapter in getattr(model, "peft_config", {}).values()):
        return "prompt learning"
    for module in model.modules():
        if isinstance(module, BaseTunerLayer) and not _is_plain_lora(module):
            return "an adapter other than plain LoRA on linear layers"
    return None


def longest_sequence(model: Any) -> float:
    """Beyond a sliding window, attention is no longer plainly causal."""
    return getattr(model.config, "sliding_window", None) or float("inf")


def _bare(model: Any) -> Any:
    return model.get_base_model() if hasattr(model, "get_base_model") else model


def _is_plain_lora(module: Any) -> bool:
    return (
        isinstance(module, LoraLayer)
        and type(module).__name__ in ("Linear", "Linear4bit")
        and len(module.lora_A) == 1
        and not module.lora_variant
        and not any(module.lora_bias.values())
    )
