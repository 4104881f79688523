"""Faster matrix products on a CPU, for generation and training, through oneDNN's packed weights."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from bitsandbytes.functional import dequantize_4bit
from bitsandbytes.nn import Linear4bit
from transformers.activations import SiLUActivation
from transformers.models.llama.modeling_llama import LlamaMLP

from pytest_qlora.lab.environment import host_memory

_TYPICAL_ROWS = 128
"""The number of input rows that oneDNN is told to expect when it packs a weight."""
_HOST_SHARE = 0.1
"""The most of the host's memory that dequantized copies may take in training. The ledger does not count them."""
_FEWEST_WEIGHTS = 2**16
"""A layer with fewer weights is not packed, because the packed kernel's overhead would outweigh the gain."""


def can_pack(weight: Any) -> bool:
    """Whether oneDNN can pack this weight, which takes float32 on an x86 CPU with AVX."""
    on_x86 = torch.backends.cpu.get_cpu_capability().startswith("AVX") and torch.backends.mkldnn.is_available()
    return bool(on_x86 and weight.is_cpu and weight.dtype == torch.float32)


class PackedLinear:
    """A linear layer whose weight is rearranged for the kernel once. BLAS would rearrange it on every call."""

    def __init__(self, weight: Any, bias: Any) -> None:
        self.weight, self.bias = torch.ops.mkldnn._reorder_linear_weight(weight, _TYPICAL_ROWS), bias

    def __call__(self, x: Any, activation: str = "none") -> Any:
        return torch.ops.mkldnn._linear_pointwise(x.float(), self.weight, self.bias, activation, [], "").to(x.dtype)

    def times(self, x: Any, factor: Any) -> Any:
        """Return the layer's output multiplied element by element with `factor`, in one kernel."""
        return torch.ops.mkldnn._linear_pointwise.binary(x, factor, self.weight, self.bias, "mul")


def fuse_gate(mlp: Any) -> None:
    """If `mlp` is Llama's SwiGLU block with packed layers, fuse its activation and gate into the matrix products."""
    layers = (getattr(mlp, name, None) for name in ("gate_proj", "up_proj"))
    gate, up = (getattr(layer, "forward", None) for layer in layers)
    if not (isinstance(gate, PackedLinear) and isinstance(up, PackedLinear)):
        return
    # Other families give the same names to blocks that also scale, clamp or normalize.
    codes = {(kind.forward.__code__.co_code, kind.forward.__code__.co_names) for kind in (type(mlp), LlamaMLP)}
    if len(codes) == 1 and isinstance(mlp.act_fn, SiLUActivation | torch.nn.SiLU):
        down = mlp.down_proj
        mlp.forward = lambda x: down(up.times(x.float(), gate(x.float(), "swish")).to(x.dtype))


def dense_weight(module: Any) -> Any:
    """Return a linear layer's weight, dequantized if it is stored in 4 bits."""
    if isinstance(module, Linear4bit):
        return dequantize_4bit(module.weight.data, module.weight.quant_state).to(module.compute_dtype)
    return module.weight.data


def dequantize_once(model: Any) -> None:
    """Make the model's 4-bit layers multiply by packed float32 copies of their weights, if the copies fit.

    The layers' parameters do not change.
    """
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
    """The product with a frozen, packed weight, and the gradient of its input."""

    @staticmethod
    def forward(context: Any, x: Any, packed: Any) -> Any:
        context.packed = packed
        return packed(backward=False)(x)

    @staticmethod
    def backward(context: Any, gradient: Any) -> tuple[Any, None]:
        return context.packed(backward=True)(gradient.contiguous()), None
