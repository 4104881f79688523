"""Patches that run bitsandbytes' CUDA backend on a CPU. Its Python code runs, and calls into its binary do nothing."""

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

from pytest_qlora.subjects.plan.worker.patches.torch import dummy_cuda_stream
from pytest_qlora.subjects.plan.worker.placeholders import placeholder_tensor
from pytest_qlora.subjects.plan.worker.trace import Paged
from pytest_qlora.subjects.plan.worker.tracer import Tracer

_OUTLIER_SHARE = 0.001
"""The assumed share of outliers among an int8 layer's input features.

The real share depends on the weights. This figure is from the LLM.int8() paper.
"""

_MIN_PAGED_ELEMENTS = 100_000
"""bitsandbytes does not page the optimizer state of a parameter with fewer elements."""

_PROCESSORS_AND_CAPABILITY = {"hopper": (132, 9, 0), "ampere": (108, 8, 0), "turing": (40, 7, 5)}
_FROM_DEFAULT_BACKEND = ("int8_mixed_scaled_mm", "int8_scaled_mm")
"""Kernels that only call other kernels, and that CUDA takes from the default backend."""


def patches(tracer: Tracer) -> Iterator[AbstractContextManager[Any]]:
    yield _cuda_kernels(tracer)
    yield patch.object(_functions, "MatMul8bitFp", _functions.MatMul8bitLt)
    yield patch.object(Optimizer8bit, "get_state_buffer", functools.partialmethod(_state_buffer, tracer))


@contextmanager
def _cuda_kernels(tracer: Tracer) -> Iterator[None]:
    module, kernels = _backend("cuda")
    kernels = kernels | {name: _backend("default")[1][name] for name in _FROM_DEFAULT_BACKEND}
    kernels["int8_vectorwise_quant"] = functools.partial(_with_outliers, kernels["int8_vectorwise_quant"])
    kernels["int8_vectorwise_dequant"] = lambda rows, scales: rows * scales.view(-1, 1) * (1 / 127)
    module._gemm_4bit_use_custom_cuda.cache_clear()
    with (
        patch.object(module, "_gpu_dispatch_props", lambda _: _PROCESSORS_AND_CAPABILITY[tracer.architecture]),
        patch.dict(bnb.functional.name2qmap, clear=True),
        torch.library._scoped_library("bitsandbytes", "IMPL") as library,
    ):
        for name, kernel in kernels.items():
            # A kernel with this dispatch key runs before the tracer, so the tracer sees what it allocates.
            library.impl(name, functools.partial(_run_kernel, tracer, name, kernel), "AutogradCPU")
        yield


@functools.cache
def _backend(name: str) -> tuple[ModuleType, dict[str, Callable[..., Any]]]:
    """Import a private copy of a backend's module. Return it, with the kernels that it would have registered."""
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
        dummy_cuda_stream(),
    ):
        spec.loader.exec_module(module)
    return module, kernels


class _NoBinary:
    """A replacement for the compiled library, in which every function returns 0."""

    def __getattr__(self, name: str) -> Callable[..., int]:
        return lambda *_: 0


def _run_kernel(tracer: Tracer, name: str, kernel: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """Run a kernel and count its allocations as workspace, except for the result of a matmul."""
    with tracer.as_workspace(), torch._C.DisableTorchFunctionSubclass():
        result = kernel(*args, **kwargs)
    if "mm" in name:
        for tensor in result if isinstance(result, tuple) else [result]:
            tracer.assign(tensor, tracer.tenant)
    return result


def _with_outliers(kernel: Callable[..., Any], rows: Any, threshold: float = 0.0) -> Any:
    """Quantize rows to int8, and report the assumed share of their columns as outliers."""
    quantized, scales, outliers = kernel(rows, threshold)
    if outliers is not None:
        outliers = torch.arange(math.ceil(rows.shape[-1] * _OUTLIER_SHARE))
    return quantized, scales, outliers


def _state_buffer(optimizer: Any, tracer: Tracer, parameter: Any, dtype: Any = torch.float32) -> Any:
    """Make a tensor of optimizer state. Paged state is recorded as managed memory, outside the allocator."""
    if not optimizer.is_paged or parameter.numel() < _MIN_PAGED_ELEMENTS:
        return torch.zeros_like(parameter, dtype=dtype)
    size = parameter.numel() * dtype.itemsize
    tracer.trace.events.append(Paged(size))
    with torch.utils._python_dispatch._disable_current_modes():
        return placeholder_tensor([parameter.numel()], [1], dtype, size).view(parameter.shape)
