"""Measures the real batches of an epoch, and the memory that batches of several shapes need."""

import math
import tempfile
from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from statistics import median_low
from typing import Any, NamedTuple

import torch
from transformers import GradientCheckpointingLayer

from pytest_qlora.data.encoding import Encoded
from pytest_qlora.lab.jobs import TrainerSpec
from pytest_qlora.lab.worker import progress
from pytest_qlora.lab.worker.load import load_base
from pytest_qlora.lab.worker.trainer import BRIEF, build_trainer, encode_rows, optimizer_state_bytes, training_tokenizer
from pytest_qlora.subjects.memory.evidence import Shape, ShapeCost, Shapes, ShapesJob
from pytest_qlora.subjects.memory.worker.meters import Meter, meter_for
from pytest_qlora.subjects.memory.worker.window import Pass, inside_training, worst_shape


class _Batch(NamedTuple):
    shape: Shape
    lengths: list[int]
    """The number of tokens in each row, without padding."""


def measure_shapes(job: ShapesJob) -> Shapes:
    spec = job.trainer.with_training(**BRIEF, eval_on_start=False)
    tokenizer, limit = training_tokenizer(job.model, spec), spec.training["max_length"]
    rows = encode_rows(job.rows.read(), tokenizer, spec)
    if job.pad_short_rows:
        spec, rows = _cut_short(spec, rows)
    lengths = [len(row["input_ids"]) for row in rows]
    meter = meter_for(job.model.device)
    with tempfile.TemporaryDirectory() as output:
        trainer = build_trainer(spec, load_base(job.model), tokenizer, rows, None, Path(output))
        if job.pad_short_rows:
            trainer.data_collator.pad_to_multiple_of = max(limit, 32)
        batches = _epoch_batches(trainer)
        worst = max(range(len(batches)), key=lambda index: batches[index].shape.tokens)
        size, kept = spec.training["per_device_train_batch_size"], sorted(min(length, limit) for length in lengths)
        groups = [kept[start : start + size] for start in range(0, len(kept), size)]
        to_measure = _shapes_to_measure(
            batches, batches[worst], groups, size, worst_shape(spec, trainer.model.config).length
        )
        if job.pad_short_rows:  # This control is caught by its padding alone, so one pass is enough to show the cost.
            to_measure = {"typical batch": to_measure["typical batch"]}
        costs, checkpoint_inputs = inside_training(
            trainer, lambda one_pass: _costs(to_measure, one_pass, trainer.model, meter)
        )

    real = sum(sum(batch.lengths) for batch in batches)
    unasked = "pad_to_multiple_of" not in spec.training and not job.pad_short_rows
    multiple = getattr(trainer.args, "pad_to_multiple_of", None) if unasked else None
    aligned = sum(b.shape.rows * min(b.shape.length - max(b.lengths), multiple - 1) for b in batches) if multiple else 0
    early = batches[: job.early_steps * trainer.args.gradient_accumulation_steps]
    weights = sum(p.numel() * p.element_size() for p in trainer.model.parameters() if p.requires_grad)
    return Shapes(
        rows=len(rows),
        truncated_rows=sum(length > limit for length in lengths),
        max_length=limit,
        buckets=dict(sorted(Counter(2 ** math.ceil(math.log2(max(length, 1))) for length in lengths).items())),
        batches=len(batches),
        real_tokens=real,
        padding_tokens=sum(batch.shape.tokens for batch in batches) - real - aligned,
        alignment_tokens=aligned,
        grouped_padding_tokens=sum(len(group) * max(group) - sum(group) for group in groups),
        worst_batch=batches[worst].shape,
        worst_batch_index=worst,
        largest_early_tokens=max(batch.shape.tokens for batch in early),
        costs=costs,
        checkpoints=list(checkpoint_inputs),
        checkpoint_bytes_per_token=sum(checkpoint_inputs.values()),
        trainable_state_bytes=2 * weights + optimizer_state_bytes(trainer),
    )


def _cut_short(spec: TrainerSpec, rows: list[Encoded]) -> tuple[TrainerSpec, list[Encoded]]:
    """Cut the rows to a sixteenth of `max_length`, and turn off the settings that would avoid padding them."""
    keep = max(2, spec.training["max_length"] // 16)
    short = [Encoded(input_ids=row["input_ids"][-keep:], labels=row["input_ids"][-keep:]) for row in rows]
    return spec.with_training(packing=False, padding_free=False), short


def _epoch_batches(trainer: Any) -> list[_Batch]:
    """Return every batch of the first epoch, from the trainer's own sampler and collator."""
    collate, batches = trainer.data_collator, []

    def collate_lengths(features: list[dict[str, Any]]) -> Any:
        batch = collate(features)
        rows, length = batch["input_ids"].shape
        lengths = [len(feature["input_ids"]) for feature in features]
        # A padding-free collator joins all the rows into one.
        return [rows, length, *(lengths if rows == len(lengths) else [sum(lengths)])]

    trainer.data_collator = collate_lengths
    loader = trainer.get_train_dataloader()
    trainer.data_collator = collate
    for rows, length, *lengths in loader:
        batches.append(_Batch(Shape(rows=rows, length=length), [min(real, length) for real in lengths]))
        if len(batches) % 200 == 0:
            progress.report(len(batches), len(loader))
    return batches


def _shapes_to_measure(
    batches: list[_Batch], worst: _Batch, groups: list[list[int]], size: int, limit: int
) -> dict[str, list[int]]:
    """Return the row lengths of each batch whose memory is to be measured, by name."""
    typical = sorted(batches, key=lambda batch: batch.shape.tokens)[len(batches) // 2]
    full, rest = divmod(sum(typical.lengths), limit)
    to_measure = {
        "typical batch": typical.lengths,
        "grouped by length": [median_low(max(group) for group in groups)] * size,
        "packed": [math.ceil(sum(typical.lengths) / (full + bool(rest)))] * (full + bool(rest)),
        "worst batch": worst.lengths,
    }
    to_measure |= {f"micro-batch {rows}": [limit] * rows for rows in sorted({1, max(1, size // 2), size})}
    return to_measure | {f"length {length}": [length] * size for length in (limit // 4, limit // 2) if length > 1}


def _costs(
    to_measure: dict[str, list[int]], one_pass: Pass, model: Any, meter: Meter
) -> tuple[list[ShapeCost], dict[str, int]]:
    """Measure a pass over each batch. Also return the input bytes per token of each checkpointed module."""
    checkpoint_inputs: dict[str, int] = {}

    def note(name: str, inputs: Sequence[Any]) -> None:
        if inputs and isinstance(inputs[0], torch.Tensor):
            checkpoint_inputs[name.removeprefix("base_model.model.")] = inputs[0].shape[-1] * inputs[0].element_size()

    for name, module in model.named_modules():
        if isinstance(module, GradientCheckpointingLayer) and module.gradient_checkpointing:
            module.register_forward_pre_hook(lambda _, inputs, name=name: note(name, inputs))
    known: dict[tuple[int, ...], ShapeCost] = {}
    with meter.counting():
        one_pass([8])  # This first pass allocates gradients and workspaces, so that no shape is charged for them.
        for done, (name, lengths) in enumerate(to_measure.items()):
            progress.report(done, len(to_measure))
            if tuple(lengths) not in known:
                known[tuple(lengths)] = _cost(name, lengths, one_pass, meter)
    return [
        known[tuple(lengths)].model_copy(update={"name": name}) for name, lengths in to_measure.items()
    ], checkpoint_inputs


def _cost(name: str, lengths: list[int], one_pass: Pass, meter: Meter) -> ShapeCost:
    meter.peaks()  # This resets the peaks, so the next reading is the memory at rest.
    at_rest = meter.peaks().allocated
    try:
        rows, length = one_pass(lengths)["input_ids"].shape
    except torch.OutOfMemoryError:
        return ShapeCost(name=name, shape=Shape(rows=len(lengths), length=max(lengths)), activation_bytes=None)
    return ShapeCost(
        name=name, shape=Shape(rows=rows, length=length), activation_bytes=meter.peaks().allocated - at_rest
    )
