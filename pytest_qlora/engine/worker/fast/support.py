"""Which models the fast path supports. There is no list: each base is tried and compared with its own forward pass."""

import math
from typing import Any

import torch
from torch.nn.attention import sdpa_kernel

from pytest_qlora.engine.worker.fast.runner import ATTENTION_KERNELS, Runner, Unsupported

_ATTENTION_LAYERS = {"full_attention", "sliding_attention"}
_TOLERANCE = {4: 1e-3, 2: 0.25}
"""By the size of a float in bytes, how far the fast path's logits may be from the model's, relative to their spread."""


def obstacle_in_the_base(model: Any) -> str | None:
    """Return the reason why this base needs plain `generate`, or None if it can take the fast path."""
    config = model.config.get_text_config()
    architecture = f"the {config.model_type} architecture"
    if others := set(getattr(config, "layer_types", None) or ()) - _ATTENTION_LAYERS:
        return f"its {min(others).replace('_', ' ')} layers"
    if not type(model).__module__.startswith("transformers.models.") or not model.is_backend_compatible():
        return architecture
    if getattr(config, "reorder_and_upcast_attn", False) or not getattr(config, "is_causal", True):
        return "its kind of attention"
    if getattr(model, "is_quantized", False) and not getattr(model, "is_loaded_in_4bit", False):
        return "a quantization other than 4-bit bitsandbytes"
    try:
        with sdpa_kernel(ATTENTION_KERNELS):
            _run_trial(model)
    except Unsupported as found:
        return str(found)
    except Exception:  # The model's code makes some other assumption about its inputs.
        return architecture
    return None


def obstacle_in_the_adapter(model: Any) -> str | None:
    """Return the reason why this adapter needs plain `generate`, or None if it can take the fast path.

    The fast path can run any layer of PEFT's that treats each token on its own.
    """
    for config in getattr(model, "peft_config", {}).values():
        if config.is_prompt_learning:
            return "prompt learning"
        if getattr(config, "alora_invocation_tokens", None):
            return "an adapter that only some tokens switch on"
        if config.peft_type not in ("LORA", "IA3", "LOHA", "LOKR"):
            return f"an adapter of the kind {config.peft_type.value}"
    return None


def longest_sequence(model: Any) -> float:
    """Return the longest row for the fast path. Beyond it, rotary positions depend on the batch's longest row."""
    config = model.config.get_text_config()
    rope = getattr(config, "rope_parameters", None) or {}
    limits = [
        table.get("original_max_position_embeddings", config.max_position_embeddings)
        for table in (rope, *(value for value in rope.values() if isinstance(value, dict)))
        if table.get("rope_type") in ("dynamic", "longrope")
    ]
    return float(min(limits, default=math.inf))


@torch.no_grad()
def _run_trial(model: Any) -> None:
    """Run two short rows on the fast path, and raise Unsupported unless they match the model's own forward pass."""
    # Tokens at either end of a vocabulary are hardly trained, and magnify rounding errors, so they are avoided.
    runner, start = Runner(model), model.config.get_text_config().vocab_size // 4
    first, second = list(range(start, start + 6)), list(range(start + 6, start + 13))
    # The first row is made NaN, which reaches the second through any layer that mixes tokens outside attention.
    with model.get_input_embeddings().register_forward_hook(
        lambda _, given, output: output.masked_fill(given[0][..., None] <= max(first), math.nan)
    ):
        _, packed = runner.logits([first, second], [1, len(second)])
    if not packed.isfinite().all():
        raise Unsupported("layers that mix tokens outside attention")
    if set(runner.windows.values()) != _declared_windows(model.config.get_text_config()):
        raise Unsupported("a sliding window that its layers do not tell")
    stepped: list[Any] = []

    def follow(_: object, logits: Any) -> None:
        stepped.append(logits[0].clone())
        logits[0, second[-1]] = math.inf

    runner.generate([second[:-1]], 2, [], follow)
    own = model(input_ids=torch.tensor([second], device=model.device), use_cache=False).logits[0].float()
    for found, expected in ((packed, own), (stepped[1], own[-1])):
        if not _spread(found - expected) <= _TOLERANCE[model.dtype.itemsize] * _spread(expected):
            raise Unsupported("logits that differ on the fast path")


def _spread(logits: Any) -> float:
    """Return the norm of the logits after subtracting each position's mean.

    The mean changes no probability, and in 16 bits it holds most of the error.
    """
    return float((logits - logits.mean(dim=-1, keepdim=True)).norm())


def _declared_windows(config: Any) -> set[int | None]:
    """Return the sliding windows that the config declares. The trial is too short to reach the end of one."""
    window = getattr(config, "sliding_window", None)
    kinds = getattr(config, "layer_types", None) or ["sliding_attention"]
    return {window if kind == "sliding_attention" else None for kind in kinds}
