"""Patches that make transformers load and train a base as it does on CUDA, without weight files or flash-attn."""

import os
import sys
from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from typing import Any
from unittest.mock import patch

import torch
from transformers import PreTrainedModel, Trainer, TrainingArguments, modeling_utils
from transformers import modeling_flash_attention_utils as flash_utils

from pytest_qlora.core.errors import BadInput
from pytest_qlora.subjects.plan.worker.cuda import attention
from pytest_qlora.subjects.plan.worker.patches import liger
from pytest_qlora.subjects.plan.worker.tracer import Tracer
from pytest_qlora.subjects.plan.worker.untraceable import MEASURE_INSTEAD, UNTRACEABLE_SETTINGS


def patches(tracer: Tracer) -> Iterator[AbstractContextManager[Any]]:
    yield from _flash_attention(tracer)
    yield _patching_liger_when_training_starts(tracer)
    yield patch.object(modeling_utils, "caching_allocator_warmup", _warm_up_allocator)
    yield patch.dict(os.environ, HF_DEACTIVATE_ASYNC_LOAD="1")  # The tracer sees only its own thread.
    yield _refusing_untraceable_arguments()


@contextmanager
def reading_weights_from(file: Any) -> Iterator[None]:
    """Make `from_pretrained` read its weights from `file`, an object that imitates an open safetensors file."""
    with (
        patch.object(modeling_utils, "_get_resolved_checkpoint_files", lambda **_: (["absent.safetensors"], None)),
        patch.object(modeling_utils, "safe_open", lambda *_, **__: file),
    ):
        yield


def _flash_attention(tracer: Tracer) -> Iterator[AbstractContextManager[Any]]:
    """Replace the flash-attn package, and keep the code with which transformers calls it.

    Every version of FlashAttention is traced as version 2, whose kernels torch also ships.
    """

    def check(model: Any, attn_implementation: str | None, *args: Any, **kwargs: Any) -> Any:
        if "flash" not in (attn_implementation or ""):
            return original_check(model, attn_implementation, *args, **kwargs)
        if tracer.architecture == "turing" or not model._supports_flash_attn:
            unsupported = "cards older than Ampere" if model._supports_flash_attn else type(model).__name__
            raise BadInput(f'base.attn_implementation: FlashAttention does not run on {unsupported}; use "sdpa"')
        return "flash_attention_2"

    original_check = PreTrainedModel._check_and_adjust_attn_implementation
    padded, unpadded = attention.flash_functions(tracer)
    package = (padded, unpadded, None, flash_utils._pad_input, flash_utils._unpad_input)
    yield patch.object(PreTrainedModel, "_check_and_adjust_attn_implementation", check)
    yield patch.object(flash_utils, "_lazy_imports", lambda *_, **__: package)
    yield patch.object(flash_utils, "_loaded_implementation", None)


@contextmanager
def _patching_liger_when_training_starts(tracer: Tracer) -> Iterator[None]:
    """Importing Liger takes seconds, so wait until `Trainer.train` shows whether the trainer uses it."""

    def train(trainer: Any, *args: Any, **kwargs: Any) -> Any:
        if trainer.args.use_liger_kernel or "liger_kernel" in sys.modules:
            for liger_patch in liger.patches(tracer):
                stack.enter_context(liger_patch)
        return original_train(trainer, *args, **kwargs)

    original_train = Trainer.train
    with ExitStack() as stack, patch.object(Trainer, "train", train), liger.undoing_its_changes():
        yield


def _warm_up_allocator(model: Any, device_map: dict[str, Any], quantizer: Any) -> None:
    """Allocate and free one block as large as the model, as transformers does on CUDA. The weights then reuse it."""
    size = sum(modeling_utils.get_total_byte_count(model, device_map, quantizer).values())
    torch.empty(int(size // 2), dtype=torch.float16)


def _refusing_untraceable_arguments() -> AbstractContextManager[Any]:
    """Keep the trainer on the CPU, and refuse untraceable settings that its code turns on outside the recipe."""

    def post_init(arguments: Any) -> None:
        if asked := [key for key in UNTRACEABLE_SETTINGS if getattr(arguments, key, None)]:
            raise BadInput(f"the trainer sets {', '.join(asked)}, which cannot be traced; {MEASURE_INSTEAD}")
        arguments.use_cpu = True
        original_post_init(arguments)

    original_post_init = TrainingArguments.__post_init__
    return patch.object(TrainingArguments, "__post_init__", post_init)
