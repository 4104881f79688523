"""Patches that make accelerate use DDP, loss scaling and the allocator's cache as it does on CUDA."""

import functools
import os
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from types import SimpleNamespace
from typing import Any
from unittest.mock import patch

import torch
from accelerate import Accelerator
from accelerate.state import AcceleratorState, GradientState

from pytest_qlora.subjects.plan.worker.tracer import Tracer


def patches(tracer: Tracer) -> Iterator[AbstractContextManager[Any]]:
    if tracer.trace.processes > 1:
        yield _wrapping_in_ddp(tracer)
    yield _scaling_float16_losses()
    backend = ("cuda", SimpleNamespace(empty_cache=tracer.empty_cache))
    yield patch("accelerate.utils.memory.get_torch_accelerator_backend", lambda: backend)
    yield _fresh_global_state()


@contextmanager
def _wrapping_in_ddp(tracer: Tracer) -> Iterator[None]:
    """Trace one process of a DDP run. torch's real DistributedDataParallel runs in a group of one process."""

    def prepare_model(accelerator: Any, model: Any, device_placement: Any = None, evaluation_mode: bool = False) -> Any:
        model = original_prepare_model(accelerator, model, device_placement, evaluation_mode)
        if evaluation_mode or not any(parameter.requires_grad for parameter in model.parameters()):
            return model
        options = accelerator.ddp_handler.to_kwargs() if accelerator.ddp_handler else {}
        trace, first = tracer.trace, len(tracer.trace.sizes)
        wrapped = torch.nn.parallel.DistributedDataParallel(model, **options)
        freed = {~event for event in trace.events if isinstance(event, int) and event < 0}
        # The allocations that DDP has not freed are the buckets in which it averages gradients.
        for number in range(first, len(trace.sizes)):
            trace.tenants[number] = "workspace" if number in freed else "gradients"
        return wrapped

    original_prepare_model = Accelerator.prepare_model
    torch.distributed.init_process_group("gloo", store=torch.distributed.HashStore(), rank=0, world_size=1)
    try:
        with patch.object(Accelerator, "prepare_model", prepare_model):
            yield
    finally:
        torch.distributed.destroy_process_group()


def _scaling_float16_losses() -> AbstractContextManager[Any]:
    """Turn on autocast and a gradient scaler for float16, which accelerate leaves off on a CPU."""

    def init(accelerator: Any, *args: Any, **kwargs: Any) -> None:
        original_init(accelerator, *args, **kwargs)
        if accelerator.mixed_precision == "fp16":
            accelerator.native_amp, accelerator.scaler = True, torch.amp.GradScaler("cpu")

    original_init = Accelerator.__init__
    return patch.object(Accelerator, "__init__", functools.wraps(original_init)(init))


@contextmanager
def _fresh_global_state() -> Iterator[None]:
    """Reset accelerate before and after a trace, because it keeps one precision and device for the whole process."""

    def reset() -> None:
        AcceleratorState._reset_state(reset_partial_state=True)
        GradientState._reset_state()

    reset()
    try:
        with patch.dict(os.environ):
            yield
    finally:
        reset()
