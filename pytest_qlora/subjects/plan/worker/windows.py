"""Short training runs over given rows. The ledger's standard window uses a fixed schedule of shapes instead."""

import math
import tempfile
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import Any

from torch.utils._python_dispatch import _disable_current_modes
from torch.utils.data import DataLoader

from pytest_qlora.data.encoding import Encoded
from pytest_qlora.lab.jobs import TrainerSpec
from pytest_qlora.lab.worker.trainer import BRIEF, build_trainer
from pytest_qlora.subjects.memory.worker.window import Observer, announce_phases, in_order, synthetic_rows

_MAX_LAYER_PASSES = 400
"""The most batches times layers to trace for a data set. That many take about ten seconds."""


def run_lengths(spec: TrainerSpec, model: Any, tokenizer: Any, observer: Observer, lengths: Sequence[int]) -> None:
    """Train once over rows of these lengths, evaluate the first two batches of them, and save.

    If the rows fill no more than one batch, they are repeated for three steps, so that the optimizer's state is
    counted.
    """
    rows = spec.training["per_device_train_batch_size"]
    accumulation = spec.training.get("gradient_accumulation_steps", 1)
    if len(lengths) <= rows:
        accumulation = min(accumulation, 2)
        lengths = [lengths[row % len(lengths)] for row in range(rows)] * accumulation * 3
    spec = in_order(spec).with_training(
        gradient_accumulation_steps=accumulation,
        max_steps=max(2, math.ceil(len(lengths) / (rows * accumulation))),
    )
    _run(spec, model, tokenizer, observer, synthetic_rows(lengths, model.config))


def run_data(spec: TrainerSpec, model: Any, tokenizer: Any, observer: Observer, rows: Sequence[Encoded]) -> None:
    """Train on the batches that decide an epoch's memory, in the order that the trainer's sampler gives them."""
    accumulation = min(spec.training.get("gradient_accumulation_steps", 1), 2)
    most = max(6, _MAX_LAYER_PASSES // model.config.get_text_config().num_hidden_layers)

    def keep_decisive_batches(trainer: Any) -> None:
        with _disable_current_modes():
            batches = _decisive_batches(trainer.get_train_dataloader(), most)
        trainer.get_train_dataloader = lambda: DataLoader(batches, batch_size=None, collate_fn=dict)
        trainer.args.max_steps = max(2, math.ceil(len(batches) / accumulation))

    _run(
        spec.with_training(gradient_accumulation_steps=accumulation),
        model,
        tokenizer,
        observer,
        rows,
        keep_decisive_batches,
    )


def _decisive_batches(batches: Iterable[Any], most: int) -> list[Any]:
    """Choose up to `most` batches, and repeat the largest one at the end.

    A batch that is larger than all before it is chosen first, because it grows the allocator's cache. The earliest
    other batches fill the remaining places.
    """
    records: dict[int, Any] = {}
    earliest: dict[int, Any] = {}
    largest = 0
    for at, batch in enumerate(batches):
        if (tokens := batch["input_ids"].numel()) > largest:
            records[at], largest = batch, tokens
        elif len(earliest) < most:
            earliest[at] = batch
    # If rows are sorted by length, every batch is the largest so far, so only the last ones are kept. The largest batch
    # is repeated so that it also runs once the optimizer's state exists.
    chosen = dict([*list(records.items())[-most:], *earliest.items()][:most])
    return [*(chosen[at] for at in sorted(chosen)), records[max(records)]]


def _run(
    spec: TrainerSpec,
    model: Any,
    tokenizer: Any,
    observer: Observer,
    rows: Sequence[Encoded],
    on_built: Callable[[Any], None] | None = None,
) -> None:
    spec = spec.with_training(**BRIEF, eval_on_start=False, auto_find_batch_size=False)
    evaluation = [rows[row % len(rows)] for row in range(2 * spec.training["per_device_eval_batch_size"])]
    with tempfile.TemporaryDirectory() as output:
        observer.enter("attach")
        trainer = build_trainer(spec, model, tokenizer, rows, evaluation, Path(output), only_shapes=True)
        if on_built:
            on_built(trainer)
        announce_phases(trainer, ["typical"], observer)
        trainer.train()
        trainer.evaluate()
        observer.enter("save")
        trainer.save_model(output)
