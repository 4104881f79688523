"""Patches that make TRL compute its loss and pad its batches as it does on CUDA."""

import collections
from collections.abc import Iterator
from contextlib import AbstractContextManager
from types import SimpleNamespace
from typing import Any
from unittest.mock import patch

from trl import DPOConfig, SFTConfig
from trl.kernels import chunked_logprob

from pytest_qlora.subjects.plan.worker.tracer import Tracer


def patches(tracer: Tracer) -> Iterator[AbstractContextManager[Any]]:
    yield from _fused_loss()
    # Hashing would read every weight. It works on host copies, so it allocates nothing on the card.
    yield patch("trl.trainer.dpo_trainer.hash_module", lambda _: "")
    if tracer.architecture == "hopper":
        yield from map(_keeping_auto_padding, (SFTConfig, DPOConfig))


def _fused_loss() -> Iterator[AbstractContextManager[Any]]:
    """Take TRL's Triton path, which scores only supervised tokens. Its kernels work in place, so they are skipped."""
    empty_kernel: Any = collections.defaultdict(lambda: lambda *_, **__: None)
    yield patch("trl.trainer.utils._use_triton", lambda _: True)
    yield patch.multiple(
        chunked_logprob,
        create=True,
        triton=SimpleNamespace(cdiv=lambda size, unit: -(-size // unit)),
        _use_triton=lambda _: True,
        _forward_kernel=empty_kernel,
        _backward_kernel=empty_kernel,
        _addmm_fp32=_addmm_fp32,
    )


def _addmm_fp32(total: Any, left: Any, right: Any) -> None:
    """Allocate nothing: CUDA adds a half-precision product to `total` without float32 copies of its factors."""


def _keeping_auto_padding(config_class: Any) -> AbstractContextManager[Any]:
    """Keep `pad_to_multiple_of="auto"`, which TRL drops on a CPU. On Hopper it pads batches for cuDNN's attention."""

    def post_init(config: Any) -> None:
        asked = config.pad_to_multiple_of
        original_post_init(config)
        if asked == "auto":
            config.pad_to_multiple_of = asked

    original_post_init = config_class.__post_init__
    return patch.object(config_class, "__post_init__", post_init)
