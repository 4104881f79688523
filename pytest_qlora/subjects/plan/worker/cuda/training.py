"""What torch's optimizers, accelerate, transformers and TRL do differently on CUDA."""

import collections
import functools
import os
import sys
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from types import SimpleNamespace
from typing import Any
from unittest.mock import patch

import torch
from accelerate import Accelerator
from accelerate.state import AcceleratorState, GradientState
from transformers import TrainingArguments, modeling_utils
from trl import DPOConfig, SFTConfig
from trl.kernels import chunked_logprob

from pytest_qlora.core.errors import BadInput
from pytest_qlora.subjects.plan.worker.refusals import INSTEAD, SETTINGS
from pytest_qlora.subjects.plan.worker.tracer import Tracer


def stand_ins(tracer: Tracer) -> Iterator[AbstractContextManager[Any]]:
    yield from _loading()
    yield from _new_layers(tracer)
    yield from _optimizers()
    yield from _cache_emptying(tracer)
    yield from _fused_loss()
    yield _own_accelerator_state()
    yield _no_unseen_kernels()
    yield patch.object(torch.cuda, "is_bf16_supported", lambda *_, **__: tracer.architecture != "turing")
    yield patch("peft.peft_model.safe_save_file", lambda *_, **__: None)  # Copies to the host; allocates nothing.
    yield patch("trl.trainer.dpo_trainer.hash_module", lambda _: "")  # Likewise, and it would read every weight.
    if tracer.architecture == "hopper":
        yield from map(_padding_for_cudnn, (SFTConfig, DPOConfig))


def _loading() -> Iterator[AbstractContextManager[Any]]:
    def warm_up(model: Any, device_map: dict[str, Any], quantizer: Any) -> None:
        """One block the size of the whole model is allocated and freed, and the weights are then cut from it."""
        size = sum(modeling_utils.get_total_byte_count(model, device_map, quantizer).values())
        torch.empty(int(size // 2), dtype=torch.float16)

    yield patch.object(modeling_utils, "caching_allocator_warmup", warm_up)
    yield patch.dict(os.environ, HF_DEACTIVATE_ASYNC_LOAD="1")  # The tracer sees only its own thread.


def _new_layers(tracer: Tracer) -> Iterator[AbstractContextManager[Any]]:
    """PEFT builds LoRA's matrices on the host, and only then moves them to the device."""

    def on_the_host(layer: Any, *args: Any, **kwargs: Any) -> None:
        with tracer.on_the_host() if kwargs.get("device") is None else nullcontext():
            build(layer, *args, **kwargs)

    def moving(module: Any, *args: Any, **kwargs: Any) -> Any:
        moved = move(module, *args, **kwargs)
        for parameter in moved.parameters():
            tracer.arrive(parameter)
        return moved

    build, move = torch.nn.Linear.__init__, torch.nn.Module.to
    yield patch.object(torch.nn.Linear, "__init__", on_the_host)
    yield patch.object(torch.nn.Module, "to", moving)


def _optimizers() -> Iterator[AbstractContextManager[Any]]:
    def with_loss_scaling(accelerator: Any, *args: Any, **kwargs: Any) -> None:
        start(accelerator, *args, **kwargs)
        if accelerator.mixed_precision == "fp16":
            accelerator.native_amp, accelerator.scaler = True, torch.amp.GradScaler("cpu")

    start = Accelerator.__init__
    yield patch.object(Accelerator, "__init__", functools.wraps(start)(with_loss_scaling))
    # Optimizers update all tensors at once on CUDA, which takes a temporary the size of all of them.
    yield patch.object(sys.modules["torch.optim.optimizer"], "_get_foreach_kernels_supported_devices", lambda: ["cpu"])


def _cache_emptying(tracer: Tracer) -> Iterator[AbstractContextManager[Any]]:
    def empty_cache() -> None:
        tracer.trace.events.append("empty-cache")

    def is_available() -> bool:
        """True only for `if torch.cuda.is_available(): torch.cuda.empty_cache()`; other CUDA calls would fail."""
        return "empty_cache" in sys._getframe(1).f_code.co_names

    yield patch.object(torch.cuda, "empty_cache", empty_cache)
    yield patch.object(torch.cuda, "is_available", is_available)
    backend = ("cuda", SimpleNamespace(empty_cache=empty_cache))
    yield patch("accelerate.utils.memory.get_torch_accelerator_backend", lambda: backend)


def _fused_loss() -> Iterator[AbstractContextManager[Any]]:
    """TRL's Triton path scores only supervised tokens, and its kernels work in place."""
    kernel: Any = collections.defaultdict(lambda: lambda *_, **__: None)
    yield patch("trl.trainer.utils._use_triton", lambda _: True)
    yield patch.multiple(
        chunked_logprob,
        create=True,
        triton=SimpleNamespace(cdiv=lambda size, unit: -(-size // unit)),
        _use_triton=lambda _: True,
        _forward_kernel=kernel,
        _backward_kernel=kernel,
        _addmm_fp32=_addmm_fp32,
    )


def _addmm_fp32(total: Any, left: Any, right: Any) -> None:
    """Half-precision factors are accumulated without being widened first."""


def _padding_for_cudnn(arguments: Any) -> AbstractContextManager[Any]:
    def keeping_auto(config: Any) -> None:
        asked = config.pad_to_multiple_of
        finish(config)
        if asked == "auto":
            config.pad_to_multiple_of = asked

    finish = arguments.__post_init__
    return patch.object(arguments, "__post_init__", keeping_auto)


def _no_unseen_kernels() -> AbstractContextManager[Any]:
    """A trainer's own code can ask for these too, out of the recipe's sight."""

    def checked(arguments: Any) -> None:
        if asked := [key for key in SETTINGS if getattr(arguments, key, None)]:
            raise BadInput(f"the trainer sets {', '.join(asked)}, which cannot be traced; {INSTEAD}")
        arguments.use_cpu = True
        finish(arguments)

    finish = TrainingArguments.__post_init__
    return patch.object(TrainingArguments, "__post_init__", checked)


@contextmanager
def _own_accelerator_state() -> Iterator[None]:
    """accelerate keeps one precision and device for the whole process."""

    def reset() -> None:
        AcceleratorState._reset_state(reset_partial_state=True)
        GradientState._reset_state()

    reset()
    try:
        with patch.dict(os.environ):
            yield
    finally:
        reset()
