"""CUDA's autocast rules in place of the CPU's (ATen/autocast_mode.h), and two other choices made by device."""

import functools
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Any
from unittest.mock import patch

import torch

from pytest_qlora.subjects.plan.worker.tracer import Tracer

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


def stand_ins(tracer: Tracer) -> Iterator[AbstractContextManager[Any]]:
    yield _cuda_rules()
    # PEFT and transformers ask about CUDA's autocast, often by naming no device.
    enabled, dtype, start = torch.is_autocast_enabled, torch.get_autocast_dtype, torch.autocast.__init__
    yield patch.object(torch, "is_autocast_enabled", lambda *_, **__: enabled("cpu"))
    yield patch.object(torch, "get_autocast_dtype", lambda *_, **__: dtype("cpu"))
    yield patch.object(torch.autocast, "__init__", lambda self, device_type, *a, **k: start(self, "cpu", *a, **k))
    yield patch.object(torch.nn.functional, "dropout", _dropout)


def _dropout(input: Any, p: float = 0.5, training: bool = True, inplace: bool = False) -> Any:
    """CUDA's fused kernel keeps a mask of one byte an element."""
    if training and 0 < p < 1 and not inplace:
        return torch.native_dropout(input, p, True)[0]
    return (torch.dropout_ if inplace else torch.dropout)(input, p, training)


@functools.cache
def _only_on_cpu() -> list[str]:
    on_cpu, on_cuda = map(torch._C._dispatch_get_registrations_for_dispatch_key, ("AutocastCPU", "AutocastCUDA"))
    return [name.removeprefix("aten::") for name in set(on_cpu) - set(on_cuda) if name.startswith("aten::")]


@contextmanager
def _cuda_rules() -> Iterator[None]:
    with torch.library._scoped_library("aten", "IMPL") as library:
        for name in _only_on_cpu():
            library.impl(name, torch.library.fallthrough_kernel, "AutocastCPU")
        for names, rule in ((TO_FLOAT32, _in_float32), (RESULT_IN_FLOAT32, _to_float32), (TO_HALF, _in_half)):
            for name in names:
                packet, _, overload = name.partition(".")
                op = getattr(getattr(torch.ops.aten, packet), overload or "default")
                library.impl(name, functools.partial(rule, op), "AutocastCPU")
        yield


def cast(value: Any, dtype: Any) -> Any:
    if isinstance(value, list):
        return [cast(item, dtype) for item in value]
    eligible = isinstance(value, torch.Tensor) and value.dtype in (*_HALVES, torch.float32)
    return value.to(dtype) if eligible else value


def without_autocast() -> AbstractContextManager[Any]:
    guard: AbstractContextManager[Any] = torch._C._ExcludeDispatchKeyGuard(_AUTOCAST)
    return guard


def _in_float32(op: Any, *args: Any, **kwargs: Any) -> Any:
    with without_autocast():
        return op(*cast(list(args), torch.float32), **kwargs)


def _in_half(op: Any, *args: Any, **kwargs: Any) -> Any:
    with without_autocast():
        return op(*cast(list(args), torch.get_autocast_dtype("cpu")), **kwargs)


def _to_float32(op: Any, source: Any, *args: Any, **kwargs: Any) -> Any:
    aten = torch.ops.aten
    with without_autocast():
        if source.dtype not in _HALVES:
            return op(source, *args, **kwargs)
        if op not in (aten.softmax.int, aten.log_softmax.int):
            return op(source, *args, **kwargs | {"dtype": kwargs.get("dtype") or torch.float32})
        dim, dtype = args[0], (args[1] if len(args) > 1 else None) or torch.float32
        if source.dtype == torch.float16 and dtype == torch.float32:  # Widened inside the kernel; bfloat16 is not.
            return (aten._softmax if op is aten.softmax.int else aten._log_softmax)(source, dim, True)
        return op(source, dim, dtype)
