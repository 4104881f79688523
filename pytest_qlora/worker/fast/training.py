"""Training on a CPU without dequantizing each weight twice a step. Never for a run whose memory is measured."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from bitsandbytes.nn import Linear4bit

from pytest_qlora.core.host import host_memory
from pytest_qlora.worker.fast.packed import PackedLinear, can_pack
from pytest_qlora.worker.fast.shortcuts import dense_weight

_HOST_SHARE = 0.1
"""For the copies, which the recipe's own ledger does not count."""
_FEWEST_WEIGHTS = 2**16
"""A smaller layer's product is over before the packed kernel has started."""


def dequantize_once(model: Any) -> None:
    """The 4-bit layers keep their parameters, and multiply by packed float32 copies of them."""
    layers = [
        layer
        for layer in model.modules()
        if type(layer) is Linear4bit
        and "forward" not in vars(layer)
        and layer.in_features * layer.out_features >= _FEWEST_WEIGHTS
        and can_pack(layer.weight.new_empty(0, dtype=layer.compute_dtype or torch.uint8))
    ]
    if sum(2 * 4 * layer.in_features * layer.out_features for layer in layers) <= _HOST_SHARE * host_memory():
        for layer in layers:
            layer.forward = _forward_of(layer)


def _forward_of(layer: Any) -> Callable[[Any], Any]:
    own = layer.forward

    @functools.cache
    def packed(*, backward: bool) -> PackedLinear:
        weight = dense_weight(layer)
        return PackedLinear(weight.T.contiguous() if backward else weight, None)

    def forward(x: Any) -> Any:
        if torch.is_autocast_enabled("cpu"):
            return own(x)
        product = _Product.apply(x, packed)
        return product if layer.bias is None else product + layer.bias.to(product.dtype)

    return forward


class _Product(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, x: Any, packed: Any) -> Any:
        context.packed = packed
        return packed(backward=False)(x)

    @staticmethod
    def backward(context: Any, gradient: Any) -> tuple[Any, None]:
        return context.packed(backward=True)(gradient.contiguous()), None
