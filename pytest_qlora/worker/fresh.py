"""A trainer on an untouched base, for jobs that need several in one process."""

import copy
import gc
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch

from pytest_qlora.core.errors import BadInput
from pytest_qlora.core.jobs.job import ModelSpec, TrainerSpec
from pytest_qlora.core.rows import Row
from pytest_qlora.core.units import GiB
from pytest_qlora.worker.fast.training import dequantize_once
from pytest_qlora.worker.load import load_base
from pytest_qlora.worker.trainer import BRIEF, build_trainer, encode_rows, training_tokenizer

_pristine: dict[str, Any] = {}


def fresh_base(spec: ModelSpec) -> Any:
    """Quantizing is slow on a CPU, so there a small base is loaded once and copied. A GPU has no room to spare."""
    if spec.device == "cuda":
        gc.collect()  # A trainer is full of cycles, which would keep the last base on the card.
        torch.cuda.empty_cache()
    key = spec.model_dump_json()
    if key not in _pristine:
        model = load_base(spec)
        if spec.device != "cpu" or (spec.quantization or {}).get("load_in_8bit") or model.get_memory_footprint() > GiB:
            gc.collect()
            return model
        _pristine[key] = model
    return copy.deepcopy(_pristine[key])


def fresh_trainer(
    model: ModelSpec, spec: TrainerSpec, rows: Sequence[Row], output: Path, validation: Sequence[Row] | None = None
) -> Any:
    """It writes only to `output`, and sends nothing anywhere."""
    spec = spec.with_training(**BRIEF, push_to_hub=False, eval_on_start=False)
    tokenizer = training_tokenizer(model, spec)
    encoded = encode_rows(rows, tokenizer, spec)
    held_out = encode_rows(validation, tokenizer, spec) if validation else None
    trainer = build_trainer(spec, fresh_base(model), tokenizer, encoded, held_out, output)
    dequantize_once(trainer.model)
    trainer.args.output_dir = str(output)
    return trainer


def has_rows(trainer: Any) -> bool:
    return not hasattr(trainer.train_dataset, "__len__") or len(trainer.train_dataset) > 0


def insist_on_rows(trainer: Any) -> None:
    if not has_rows(trainer):
        raise BadInput("the trainer dropped every row: none has an answer within training.max_length")
