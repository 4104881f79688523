"""Patches that let Liger run without a GPU. Its Python code allocates as on CUDA, and its Triton kernels do nothing."""

import sys
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from importlib.util import find_spec
from typing import Any
from unittest.mock import patch

import torch

from pytest_qlora.core.errors import BadInput
from pytest_qlora.core.units import MiB
from pytest_qlora.subjects.plan.worker.tracer import Tracer

_AUTOTUNER_BUFFER_BYTES = 256 * MiB
"""At a kernel's first launch Triton times its configurations, and flushes the L2 cache with a buffer of this size."""


def patches(tracer: Tracer) -> Iterator[AbstractContextManager[Any]]:
    if not (find_spec("liger_kernel") and find_spec("triton")):
        raise BadInput("a plan with use_liger_kernel needs Liger installed: pip install 'pytest-qlora[liger]' (Linux)")
    tuned: set[Any] = set()

    def launcher(kernel: Any, grid: Any) -> Callable[..., None]:
        if len(getattr(kernel, "configs", ())) > 1 and kernel not in tuned:
            tuned.add(kernel)
            with tracer.as_workspace():
                torch.empty(_AUTOTUNER_BUFFER_BYTES, dtype=torch.uint8)
        return lambda *_, **__: None

    yield patch("triton.runtime.jit.KernelInterface.__getitem__", launcher)
    yield patch("liger_kernel.ops.fused_linear_cross_entropy._can_use_mm_out", _can_use_mm_out)


@contextmanager
def undoing_its_changes() -> Iterator[None]:
    """On exit, restore the names that Liger replaces in transformers' and torch's modules.

    Liger never restores them itself, and one process traces many runs.
    """
    patched = [
        vars(module)
        for name, module in list(sys.modules.items())
        if name == "torch.nn.functional" or (name.startswith("transformers.models.") and ".modeling_" in name)
    ]
    before = [dict(names) for names in patched]
    try:
        yield
    finally:
        for names, saved in zip(patched, before, strict=True):
            names.update(saved)


def _can_use_mm_out(hidden: Any, head: Any) -> bool:
    """Apply Liger's rule for writing a matmul's result in place, without requiring a CUDA tensor."""
    cast = torch.is_autocast_enabled("cpu") and hidden.dtype != torch.get_autocast_dtype("cpu")
    return bool(hidden.dtype == head.dtype and not cast and not torch.is_grad_enabled())
