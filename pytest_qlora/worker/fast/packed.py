"""fp32 products on an x86 CPU, through the oneDNN operators that torch's own compiler uses."""

from typing import Any

import torch
from transformers.activations import SiLUActivation
from transformers.models.llama.modeling_llama import LlamaMLP

_TYPICAL_ROWS = 128


def can_pack(weight: Any) -> bool:
    on_x86 = torch.backends.cpu.get_cpu_capability().startswith("AVX") and torch.backends.mkldnn.is_available()
    return bool(on_x86 and weight.is_cpu and weight.dtype == torch.float32)


class PackedLinear:
    """Its weight is rearranged for the kernel once, where BLAS does that on every call."""

    def __init__(self, weight: Any, bias: Any) -> None:
        self.weight, self.bias = torch.ops.mkldnn._reorder_linear_weight(weight, _TYPICAL_ROWS), bias

    def __call__(self, x: Any, activation: str = "none") -> Any:
        return torch.ops.mkldnn._linear_pointwise(x.float(), self.weight, self.bias, activation, [], "").to(x.dtype)

    def times(self, x: Any, factor: Any) -> Any:
        return torch.ops.mkldnn._linear_pointwise.binary(x, factor, self.weight, self.bias, "mul")


def fuse_gate(mlp: Any) -> None:
    """If this is Llama's SwiGLU block, of packed layers, have the products apply its activation and its gate."""
    layers = (getattr(mlp, name, None) for name in ("gate_proj", "up_proj"))
    gate, up = (getattr(layer, "forward", None) for layer in layers)
    if not (isinstance(gate, PackedLinear) and isinstance(up, PackedLinear)):
        return
    # Other families give the same names to blocks that also scale, clamp or normalize.
    codes = {(kind.forward.__code__.co_code, kind.forward.__code__.co_names) for kind in (type(mlp), LlamaMLP)}
    if len(codes) == 1 and isinstance(mlp.act_fn, SiLUActivation | torch.nn.SiLU):
        down = mlp.down_proj
        mlp.forward = lambda x: down(up.times(x.float(), gate(x.float(), "swish")).to(x.dtype))
