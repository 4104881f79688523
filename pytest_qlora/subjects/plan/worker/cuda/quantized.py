"""bitsandbytes on CUDA. Its own CUDA backend runs, with the calls into its binary turned into nothing."""

import functools
import importlib.util
import math
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from types import ModuleType, SimpleNamespace
from typing import Any
from unittest.mock import patch

import bitsandbytes as bnb
import torch
from bitsandbytes.autograd import _functions
from bitsandbytes.optim.optimizer import Optimizer8bit

from pytest_qlora.subjects.plan.worker.hollow import hollow_tensor
from pytest_qlora.subjects.plan.worker.trace import Paged
from pytest_qlora.subjects.plan.worker.tracer import Tracer

OUTLIER_SHARE = 0.001
"""Of an int8 layer's input features. Only the real weights can say; this is the figure of the LLM.int8() paper."""

PAGED_FROM = 100_000

_PROCESSORS_AND_CAPABILITY = {"hopper": (132, 9, 0), "ampere": (108, 8, 0), "turing": (40, 7, 5)}
_BUILT_FROM_OTHERS = ("int8_mixed_scaled_mm", "int8_scaled_mm")


class _NoBinary:
    def __getattr__(self, name: str) -> Callable[..., int]:
        return lambda *_: 0


def stand_ins(tracer: Tracer) -> Iterator[AbstractContextManager[Any]]:
    yield _cuda_kernels(tracer)
    yield patch.object(_functions, "MatMul8bitFp", _functions.MatMul8bitLt)
    yield patch.object(Optimizer8bit, "get_state_buffer", functools.partialmethod(_state_buffer, tracer))


@functools.cache
def _backend(name: str) -> tuple[ModuleType, dict[str, Callable[..., Any]]]:
    """A private copy of a backend's module, and the kernels that it would have registered."""
    kernels: dict[str, Callable[..., Any]] = {}

    def register(op: str, device: str) -> Callable[..., Any]:
        return lambda kernel: kernels.setdefault(op.removeprefix("bitsandbytes::"), kernel)

    spec = importlib.util.find_spec(f"bitsandbytes.backends.{name}.ops")
    assert spec is not None
    assert spec.loader is not None
    module = importlib.util.module_from_spec(spec)
    with (
        patch("bitsandbytes._ops.register_kernel", register),
        patch("bitsandbytes.cextension.lib", _NoBinary()),
        patch("bitsandbytes.functional._cuda_device_of", lambda _: nullcontext()),
        patch("bitsandbytes.functional.CUBLAS_Context", SimpleNamespace(get_instance=_NoBinary)),
        patch.object(torch._C, "_cuda_getCurrentRawStream", lambda _: 0, create=True),
    ):
        spec.loader.exec_module(module)
    return module, kernels


@contextmanager
def _cuda_kernels(tracer: Tracer) -> Iterator[None]:
    module, kernels = _backend("cuda")
    kernels = kernels | {name: _backend("default")[1][name] for name in _BUILT_FROM_OTHERS}
    kernels["int8_vectorwise_quant"] = functools.partial(_with_outliers, kernels["int8_vectorwise_quant"])
    kernels["int8_vectorwise_dequant"] = lambda rows, scales: rows * scales.view(-1, 1) * (1 / 127)
    module._gemm_4bit_use_custom_cuda.cache_clear()
    with (
        patch.object(module, "_gpu_dispatch_props", lambda _: _PROCESSORS_AND_CAPABILITY[tracer.architecture]),
        patch.dict(bnb.functional.name2qmap, clear=True),
        torch.library._scoped_library("bitsandbytes", "IMPL") as library,
    ):
        for name, kernel in kernels.items():
            # At this key a kernel runs above the tracer, which so sees what it allocates.
            library.impl(name, functools.partial(_run, tracer, name, kernel), "AutogradCPU")
        yield


def _run(tracer: Tracer, name: str, kernel: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    with tracer.as_workspace(), torch._C.DisableTorchFunctionSubclass():
        result = kernel(*args, **kwargs)
    if "mm" in name:
        for tensor in result if isinstance(result, tuple) else [result]:
            tracer.assign(tensor, tracer.tenant)
    return result


def _with_outliers(kernel: Callable[..., Any], rows: Any, threshold: float = 0.0) -> Any:
    quantized, scales, outliers = kernel(rows, threshold)
    if outliers is not None:
        outliers = torch.arange(math.ceil(rows.shape[-1] * OUTLIER_SHARE))
    return quantized, scales, outliers


def _state_buffer(optimizer: Any, tracer: Tracer, parameter: Any, dtype: Any = torch.float32) -> Any:
    if not optimizer.is_paged or parameter.numel() < PAGED_FROM:
        return torch.zeros_like(parameter, dtype=dtype)
    size = parameter.numel() * dtype.itemsize
    tracer.trace.events.append(Paged(size))
    with torch.utils._python_dispatch._disable_current_modes():
        return hollow_tensor([parameter.numel()], [1], dtype, size).view(parameter.shape)
