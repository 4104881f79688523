"""Faster `forward` functions for layers: weights are dequantized once, and LoRA's update is two small products."""

from collections.abc import Callable
from typing import Any

import torch
from bitsandbytes.nn import Linear4bit
from peft.tuners.lora import LoraLayer, ParamWrapper
from peft.tuners.tuners_utils import BaseTunerLayer

from pytest_qlora.engine.worker.fast.pointwise import fused_norm
from pytest_qlora.lab.environment import host_memory
from pytest_qlora.lab.worker.cpu import PackedLinear, can_pack, dense_weight, fuse_gate

Forward = Callable[..., Any]

_DENSE_SHARE = 0.4
"""The share of the device's memory for copies of weights. Free memory is ignored, so that a rerun does the same."""


class Shortcuts:
    """Replaces the `forward` of the layers of one base and its adapters with faster ones. No parameter is changed."""

    def __init__(self, base: Any) -> None:
        self._base, device = base, base.device
        total = torch.cuda.mem_get_info()[1] if device.type == "cuda" else host_memory()
        self._room = _DENSE_SHARE * total
        self._of_the_adapter: dict[Any, Forward] = {}
        copied = [module for module in base.modules() if _is_worth_a_copy(module)]
        # A layer that is not quantized already takes as much as its copy will.
        self._room -= sum(_dense_bytes(module) for module in copied if not isinstance(module, Linear4bit))
        self._of_the_base = self._copies(copied, sum(map(_dense_bytes, copied)), _dense_forward)
        self._room -= sum(map(_dense_bytes, self._of_the_base))
        self.dequantized = any(isinstance(module, Linear4bit) for module in self._of_the_base)
        if device.type == "cuda":
            self._of_the_base |= {module: norm for module in base.modules() if (norm := fused_norm(module))}
        self.install()

    def _copies(self, modules: list[Any], size: int, make: Callable[[Any], Forward]) -> dict[Any, Forward]:
        """Return `make(module)` for all the modules, or for none if copies of `size` bytes in all do not fit."""
        try:
            return {module: make(module) for module in modules} if size <= self._room else {}
        except torch.OutOfMemoryError:
            return {}

    def remove(self) -> None:
        """Give every layer its own `forward` back, until the next `install`."""
        for module in self._base.modules():
            vars(module).pop("forward", None)

    def forget_the_adapter(self) -> None:
        self.remove()
        self._of_the_adapter = {}

    def adapt(self) -> None:
        """Prepare and install the shortcuts for the adapter that has just been attached."""
        layers = [module for module in self._base.modules() if isinstance(module, LoraLayer)]
        plain = [layer for layer in layers if _is_plain_lora(layer)]
        # In 16 bits, adding the update to a copy of the weight would round a small one away.
        exact = [layer for layer in plain if isinstance(self._of_the_base.get(layer.base_layer), PackedLinear)]
        folded = self._copies(exact, sum(_dense_bytes(layer.base_layer) for layer in exact), _folded_forward)
        self._of_the_adapter = {layer: folded.get(layer) or _lora_forward(layer, self._base.dtype) for layer in plain}
        experts = [layer for layer in layers if isinstance(layer, ParamWrapper)]
        outermost = [layer for layer in experts if layer not in {other.base_layer for other in experts}]
        size = sum(layer.get_param().nbytes for layer in experts) + sum(_dense_bytes(x.base_layer) for x in folded)
        self._of_the_adapter |= self._copies(outermost, size, _experts_forward)
        self.install()

    def install(self, *, adapted: bool = True) -> None:
        """Replace the layers' `forward`. Without `adapted`, the adapter's layers only call the base's layers."""
        self.remove()
        for module, forward in (self._of_the_base | self._of_the_adapter).items():
            module.forward = forward
        if not adapted:
            bypass_the_adapter(self._base)
        for module in self._base.modules():
            fuse_gate(module)


def bypass_the_adapter(model: Any) -> None:
    """Make each of PEFT's layers call only the base's layer that it wraps."""
    for module in model.modules():
        if isinstance(module, BaseTunerLayer):
            module.forward = module.get_base_layer().forward


def can_be_bypassed(layer: Any) -> bool:
    """Whether this layer of PEFT's leaves the layer that it wraps unchanged, so that bypassing it gives the base."""
    return _is_plain_lora(layer) or isinstance(layer, ParamWrapper)


def _is_plain_lora(module: Any) -> bool:
    return (
        isinstance(module, LoraLayer)
        and type(module).__name__ in ("Linear", "Linear4bit")
        and len(module.lora_A) == 1
        and not module.lora_variant
        and not any(module.lora_bias.values())
    )


def _is_worth_a_copy(module: Any) -> bool:
    return type(module) is Linear4bit or (type(module) is torch.nn.Linear and can_pack(module.weight))


def _dense_bytes(module: Any) -> int:
    dtype = getattr(module, "compute_dtype", module.weight.dtype)
    return int(module.in_features * module.out_features * dtype.itemsize)


def _dense_forward(module: Any, weight: Any = None) -> Forward:
    weight = dense_weight(module) if weight is None else weight
    bias = None if module.bias is None else module.bias.data.to(weight.dtype)
    if can_pack(weight):
        return PackedLinear(weight, bias)
    return lambda x: torch.nn.functional.linear(x.to(weight.dtype), weight, bias).to(x.dtype)


def _factors(layer: Any) -> tuple[Any, Any, float]:
    (name,) = layer.lora_A
    return layer.lora_A[name].weight.data, layer.lora_B[name].weight.data, layer.scaling[name]


def _folded_forward(layer: Any) -> Forward:
    """Return a `forward` that multiplies by a copy of the base's weight with LoRA's update added to it."""
    down, up, scaling = _factors(layer)
    return _dense_forward(
        layer.base_layer, dense_weight(layer.base_layer).addmm(up.float(), down.float(), alpha=scaling)
    )


def _lora_forward(layer: Any, dtype: Any) -> Forward:
    base, (down, up, scaling) = layer.base_layer, _factors(layer)
    down, up = down.to(dtype).T, up.to(dtype).T

    def forward(x: Any) -> Any:
        result = base.forward(x).contiguous()
        result.view(-1, up.shape[1]).addmm_(x.reshape(-1, down.shape[0]).to(dtype) @ down, up, alpha=scaling)
        return result

    return forward


@torch.no_grad()
def _experts_forward(layer: Any) -> Forward:
    """Return a `forward` whose experts have the update added once. PEFT would add it again on every call."""
    weights = {}
    while isinstance(layer, ParamWrapper):
        (name,) = layer.lora_A
        weights[layer.parameter_name], layer = layer.get_param() + layer.get_delta_weight(name), layer.base_layer
    return lambda *given, **named: torch.func.functional_call(layer, weights, given, named)
