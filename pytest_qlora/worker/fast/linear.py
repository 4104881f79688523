"""Linear layers without their per-call overhead: dequantized once, with the LoRA update in two small products."""

from collections.abc import Callable
from typing import Any

import psutil
import torch
from bitsandbytes.functional import dequantize_4bit
from bitsandbytes.nn import Linear4bit
from peft.tuners.lora import LoraLayer

_DENSE_SHARE = 0.4
"""Of the device's whole memory, not of what is free just now, so that base and adapter are treated alike."""


def streamline(model: Any) -> bool:
    """Replace the layers' `forward`, leaving their parameters as they are. True if the weights were dequantized."""
    quantized = [module for module in model.modules() if isinstance(module, Linear4bit)]
    dense = _dequantized(quantized, model.device)
    for module, weight in dense.items():
        module.forward = _dense_forward(weight, module.bias)
    for module in model.modules():
        if isinstance(module, LoraLayer):
            _streamline_lora(module, dense.get(module.base_layer), model.dtype)
    return bool(dense)


def _dequantized(modules: list[Any], device: Any) -> dict[Any, Any]:
    total = torch.cuda.mem_get_info()[1] if device.type == "cuda" else psutil.virtual_memory().total
    if sum(m.in_features * m.out_features * m.compute_dtype.itemsize for m in modules) > _DENSE_SHARE * total:
        return {}
    try:
        return {m: dequantize_4bit(m.weight.data, m.weight.quant_state).to(m.compute_dtype) for m in modules}
    except torch.OutOfMemoryError:
        return {}


def _dense_forward(weight: Any, bias: Any) -> Callable[[Any], Any]:
    bias = None if bias is None else bias.to(weight.dtype)
    return lambda x: torch.nn.functional.linear(x.to(weight.dtype), weight, bias).to(x.dtype)


def _streamline_lora(module: Any, dense: Any, dtype: Any) -> None:
    (name,) = module.lora_A
    base, scaling = module.base_layer.forward, module.scaling[name]
    down, up = module.lora_A[name].weight.data, module.lora_B[name].weight.data
    if dense is not None and dense.dtype == torch.float32:
        dense.addmm_(up.float(), down.float(), alpha=scaling)  # In 16 bits this would round a small update away.
        module.forward = base
        return
    down, up = down.to(dtype).T, up.to(dtype).T

    def forward(x: Any) -> Any:
        result = base(x).contiguous()
        result.view(-1, up.shape[1]).addmm_(x.reshape(-1, down.shape[0]) @ down, up, alpha=scaling)
        return result

    module.forward = forward
