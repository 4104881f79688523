"""Patches that make torch choose its CUDA kernels, autocast rules and optimizer code on a CPU."""

import functools
import sys
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any
from unittest.mock import patch

import torch

from pytest_qlora.subjects.plan.worker.cuda import attention, autocast, kernels
from pytest_qlora.subjects.plan.worker.tracer import Tracer


def patches(tracer: Tracer) -> Iterator[AbstractContextManager[Any]]:
    yield patch.object(torch.nn.functional, "scaled_dot_product_attention", functools.partial(attention.sdpa, tracer))
    yield from _cuda_autocast()
    yield patch.object(torch.nn.functional, "dropout", kernels.dropout)
    yield from _building_layers_on_the_host(tracer)
    # On CUDA an optimizer updates all tensors in one call, which needs a temporary as large as all of them together.
    yield patch.object(sys.modules["torch.optim.optimizer"], "_get_foreach_kernels_supported_devices", lambda: ["cpu"])
    yield patch.object(torch.cuda, "empty_cache", tracer.empty_cache)
    yield patch.object(torch.cuda, "is_available", _is_available)
    yield patch.object(torch.cuda, "is_bf16_supported", lambda *_, **__: tracer.architecture != "turing")


def dummy_cuda_stream() -> AbstractContextManager[Any]:
    """Provide the function that returns the current CUDA stream, which a CPU build of torch lacks."""
    return patch.object(torch._C, "_cuda_getCurrentRawStream", lambda _: 0, create=True)


def _cuda_autocast() -> Iterator[AbstractContextManager[Any]]:
    yield _registering_autocast_rules()
    # PEFT and transformers ask about CUDA's autocast, often without naming a device. They get the CPU's state instead.
    is_enabled, get_dtype, init = torch.is_autocast_enabled, torch.get_autocast_dtype, torch.autocast.__init__
    yield patch.object(torch, "is_autocast_enabled", lambda *_, **__: is_enabled("cpu"))
    yield patch.object(torch, "get_autocast_dtype", lambda *_, **__: get_dtype("cpu"))
    yield patch.object(torch.autocast, "__init__", lambda self, device_type, *a, **k: init(self, "cpu", *a, **k))


@contextmanager
def _registering_autocast_rules() -> Iterator[None]:
    with torch.library._scoped_library("aten", "IMPL") as library:
        for name, rule in autocast.cuda_rules():
            library.impl(name, rule, "AutocastCPU")
        yield


def _building_layers_on_the_host(tracer: Tracer) -> Iterator[AbstractContextManager[Any]]:
    """Count a new linear layer only once it is moved to the device, because PEFT builds LoRA's on the host."""

    def init(layer: Any, *args: Any, **kwargs: Any) -> None:
        with tracer.on_the_host() if kwargs.get("device") is None else nullcontext():
            original_init(layer, *args, **kwargs)

    def to(module: Any, *args: Any, **kwargs: Any) -> Any:
        moved = original_to(module, *args, **kwargs)
        for parameter in moved.parameters():
            tracer.move_to_device(parameter)
        return moved

    original_init, original_to = torch.nn.Linear.__init__, torch.nn.Module.to
    yield patch.object(torch.nn.Linear, "__init__", init)
    yield patch.object(torch.nn.Module, "to", to)


def _is_available() -> bool:
    """Report a GPU only to a caller that goes on to call `empty_cache`. Any other CUDA call would fail."""
    return "empty_cache" in sys._getframe(1).f_code.co_names
