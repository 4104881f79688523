"""CUDA's autocast rules (ATen/autocast_mode.h), which replace the CPU's during a trace."""

import functools
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from typing import Any

import torch

TO_FLOAT32 = (
    *("acos", "asin", "cosh", "erfinv", "exp", "expm1", "log", "log10", "log2", "log1p", "reciprocal", "rsqrt", "sinh"),
    *("tan", "pow.Tensor_Scalar", "pow.Tensor_Tensor", "pow.Scalar", "softplus", "layer_norm", "native_layer_norm"),
    *("rms_norm", "group_norm", "cosine_similarity", "nll_loss", "logsumexp"),
)
RESULT_IN_FLOAT32 = (
    "softmax.int",
    "log_softmax.int",
    "cumprod",
    "cumsum",
    "linalg_vector_norm",
    "sum",
    "sum.dim_IntList",
)
TO_HALF = ("einsum", "mv", "addmv", "addr")

_AUTOCAST = torch._C.DispatchKeySet(torch._C.DispatchKey.AutocastCPU)
_HALVES = (torch.float16, torch.bfloat16)


def cuda_rules() -> Iterator[tuple[str, Callable[..., Any]]]:
    """Yield each operation whose autocast rule is replaced, with a function that follows CUDA's rule."""
    for name in _only_on_cpu():
        yield name, torch.library.fallthrough_kernel
    for names, rule in ((TO_FLOAT32, _in_float32), (RESULT_IN_FLOAT32, _result_in_float32), (TO_HALF, _in_half)):
        for name in names:
            packet, _, overload = name.partition(".")
            op = getattr(getattr(torch.ops.aten, packet), overload or "default")
            yield name, functools.partial(rule, op)


def cast(value: Any, dtype: Any) -> Any:
    """Cast a 16-bit or 32-bit float tensor, or a list of them, to `dtype`. Return other values unchanged."""
    if isinstance(value, list):
        return [cast(item, dtype) for item in value]
    eligible = isinstance(value, torch.Tensor) and value.dtype in (*_HALVES, torch.float32)
    return value.to(dtype) if eligible else value


def without_autocast() -> AbstractContextManager[Any]:
    guard: AbstractContextManager[Any] = torch._C._ExcludeDispatchKeyGuard(_AUTOCAST)
    return guard


@functools.cache
def _only_on_cpu() -> list[str]:
    """Return the operations that autocast handles on a CPU but not on CUDA."""
    on_cpu, on_cuda = map(torch._C._dispatch_get_registrations_for_dispatch_key, ("AutocastCPU", "AutocastCUDA"))
    return [name.removeprefix("aten::") for name in set(on_cpu) - set(on_cuda) if name.startswith("aten::")]


def _in_float32(op: Any, *args: Any, **kwargs: Any) -> Any:
    with without_autocast():
        return op(*cast(list(args), torch.float32), **kwargs)


def _in_half(op: Any, *args: Any, **kwargs: Any) -> Any:
    with without_autocast():
        return op(*cast(list(args), torch.get_autocast_dtype("cpu")), **kwargs)


def _result_in_float32(op: Any, source: Any, *args: Any, **kwargs: Any) -> Any:
    aten = torch.ops.aten
    with without_autocast():
        if source.dtype not in _HALVES:
            return op(source, *args, **kwargs)
        if op not in (aten.softmax.int, aten.log_softmax.int):
            return op(source, *args, **kwargs | {"dtype": kwargs.get("dtype") or torch.float32})
        dim, dtype = args[0], (args[1] if len(args) > 1 else None) or torch.float32
        # The kernel widens float16 itself, but not bfloat16.
        if source.dtype == torch.float16 and dtype == torch.float32:
            return (aten._softmax if op is aten.softmax.int else aten._log_softmax)(source, dim, True)
        return op(source, dim, dtype)
