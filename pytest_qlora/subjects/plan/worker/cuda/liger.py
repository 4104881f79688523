"""Liger's kernels. Its own Python code runs and allocates as on CUDA, and launching a Triton kernel does nothing."""

import sys
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from importlib.util import find_spec
from typing import Any
from unittest.mock import patch

import torch
from transformers import Trainer

from pytest_qlora.core.errors import BadInput
from pytest_qlora.core.units import MiB
from pytest_qlora.subjects.plan.worker.tracer import Tracer

_AUTOTUNERS_BUFFER = 256 * MiB
"""Triton times a kernel's configurations at its first launch, and flushes the L2 cache with this between runs."""


def stand_ins(tracer: Tracer) -> Iterator[AbstractContextManager[Any]]:
    yield _once_training_starts(tracer)


@contextmanager
def _once_training_starts(tracer: Tracer) -> Iterator[None]:
    """Importing Liger takes seconds, and only by then is it known whether the trainer uses it."""

    def train(trainer: Any, *args: Any, **kwargs: Any) -> Any:
        if trainer.args.use_liger_kernel or "liger_kernel" in sys.modules:
            for stand_in in _without_a_gpu(tracer):
                stack.enter_context(stand_in)
        return start(trainer, *args, **kwargs)

    start = Trainer.train
    with ExitStack() as stack, patch.object(Trainer, "train", train), _undoing_ligers_patches():
        yield


def _without_a_gpu(tracer: Tracer) -> Iterator[AbstractContextManager[Any]]:
    if not (find_spec("liger_kernel") and find_spec("triton")):
        raise BadInput("planning use_liger_kernel runs Liger's own code: pip install 'pytest-qlora[liger]' (Linux)")
    tuned: set[Any] = set()

    def launcher(kernel: Any, grid: Any) -> Callable[..., None]:
        if len(getattr(kernel, "configs", ())) > 1 and kernel not in tuned:
            tuned.add(kernel)
            with tracer.as_workspace():
                torch.empty(_AUTOTUNERS_BUFFER, dtype=torch.uint8)
        return lambda *_, **__: None

    yield patch("triton.runtime.jit.KernelInterface.__getitem__", launcher)
    yield patch("liger_kernel.ops.fused_linear_cross_entropy._can_use_mm_out", _writes_products_in_place)


def _writes_products_in_place(hidden: Any, head: Any) -> bool:
    """Liger's own rule, less its demand for a CUDA tensor."""
    cast = torch.is_autocast_enabled("cpu") and hidden.dtype != torch.get_autocast_dtype("cpu")
    return bool(hidden.dtype == head.dtype and not cast and not torch.is_grad_enabled())


@contextmanager
def _undoing_ligers_patches() -> Iterator[None]:
    """Liger replaces names in transformers' and torch's modules for good, and one process traces many runs."""
    patched = [
        vars(module)
        for name, module in list(sys.modules.items())
        if name == "torch.nn.functional" or (name.startswith("transformers.models.") and ".modeling_" in name)
    ]
    before = [dict(names) for names in patched]
    try:
        yield
    finally:
        for names, own in zip(patched, before, strict=True):
            names.update(own)
