"""Linear layers without their per-call overhead: dequantized once, with the LoRA update in two small products."""

from collections.abc import Callable
from typing import Any

import torch
from bitsandbytes.functional import dequantize_4bit
from bitsandbytes.nn import Linear4bit
from peft.tuners.lora import LoraLayer

from pytest_qlora.core.host import host_memory
from pytest_qlora.worker.fast.packed import PackedLinear, can_pack, fuse_gate

_DENSE_SHARE = 0.4
"""Of the device's whole memory, not of what is free just now, so that base and adapter are treated alike."""


def streamline(model: Any) -> bool:
    """Replace the layers' `forward`, leaving their parameters as they are. True if the weights were dequantized."""
    dense = _dequantized([module for module in model.modules() if isinstance(module, Linear4bit)], model.device)
    dequantized = bool(dense)
    adapted = [module for module in model.modules() if isinstance(module, LoraLayer)]
    folded = {module for module in adapted if _fold(module, dense.get(module.base_layer))}
    head = model.get_output_embeddings()
    if dequantized and type(head) is torch.nn.Linear and can_pack(head.weight):
        dense[head] = head.weight.data
    while dense:  # One at a time, since packing copies.
        module, weight = dense.popitem()
        module.forward = _dense_forward(weight, module.bias)
    for module in adapted:
        module.forward = module.base_layer.forward if module in folded else _lora_forward(module, model.dtype)
    for module in model.modules():
        fuse_gate(module)
    return dequantized


def restore(model: Any) -> None:
    """Undo `streamline`, which frees the dequantized weights."""
    for module in model.modules():
        vars(module).pop("forward", None)


def _dequantized(modules: list[Any], device: Any) -> dict[Any, Any]:
    total = torch.cuda.mem_get_info()[1] if device.type == "cuda" else host_memory()
    if sum(m.in_features * m.out_features * m.compute_dtype.itemsize for m in modules) > _DENSE_SHARE * total:
        return {}
    try:
        return {m: dequantize_4bit(m.weight.data, m.weight.quant_state).to(m.compute_dtype) for m in modules}
    except torch.OutOfMemoryError:
        return {}


def _dense_forward(weight: Any, bias: Any) -> Callable[[Any], Any]:
    bias = None if bias is None else bias.data.to(weight.dtype)
    if can_pack(weight):
        return PackedLinear(weight, bias)
    return lambda x: torch.nn.functional.linear(x.to(weight.dtype), weight, bias).to(x.dtype)


def _factors(module: Any) -> tuple[Any, Any, float]:
    (name,) = module.lora_A
    return module.lora_A[name].weight.data, module.lora_B[name].weight.data, module.scaling[name]


def _fold(module: Any, dense: Any) -> bool:
    """Add the update to the dequantized copy. Not in 16 bits, which would round a small update away."""
    if dense is None or dense.dtype != torch.float32:
        return False
    down, up, scaling = _factors(module)
    dense.addmm_(up.float(), down.float(), alpha=scaling)
    return True


def _lora_forward(module: Any, dtype: Any) -> Callable[[Any], Any]:
    base, (down, up, scaling) = module.base_layer.forward, _factors(module)
    down, up = down.to(dtype).T, up.to(dtype).T

    def forward(x: Any) -> Any:
        result = base(x).contiguous()
        result.view(-1, up.shape[1]).addmm_(x.reshape(-1, down.shape[0]) @ down, up, alpha=scaling)
        return result

    return forward
