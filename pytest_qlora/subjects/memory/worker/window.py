"""The measured window: a few steps, an evaluation and a save through the user's trainer, cut into phases."""

import contextlib
import functools
import tempfile
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, Protocol, TypeVar

from datasets import Dataset

from pytest_qlora.data.encoding import IGNORED, Encoded
from pytest_qlora.lab.jobs import TrainerSpec
from pytest_qlora.lab.worker.trainer import BRIEF, build_trainer
from pytest_qlora.subjects.memory.evidence import Phase, Shape, Step

Schedule = Sequence[tuple[Step, Sequence[int]]]
"""Optimizer steps in order, each with the lengths of the rows of one micro-batch."""


class Observer(Protocol):
    def enter(self, phase: Phase, step: Step | None = None, shape: Shape | None = None) -> None:
        """The phase before has ended and this one starts."""


def worst_shape(spec: TrainerSpec, config: Any) -> Shape:
    length = spec.training["max_length"]
    # Learned positions end at `n_positions`; rotary ones go on.
    return Shape(
        rows=spec.training["per_device_train_batch_size"], length=min(length, getattr(config, "n_positions", length))
    )


def typical_lengths(spec: TrainerSpec, worst: Shape, lengths: Sequence[int]) -> list[int]:
    """The rows of one micro-batch, at even quantiles of the real lengths. Packed rows are always full."""
    if spec.training.get("packing") or not lengths:
        return [worst.length] * worst.rows
    ordered = sorted(min(length, worst.length) for length in lengths)
    return [ordered[len(ordered) * (row + 1) // (worst.rows + 1)] for row in range(worst.rows)]


def standard_schedule(spec: TrainerSpec, worst: Shape, lengths: Sequence[int]) -> Schedule:
    """A typical step, once to create the optimizer's state and once warm; then the worst shape, both ways."""
    typical, full = typical_lengths(spec, worst, lengths), [worst.length] * worst.rows
    masked = [*full[1:], worst.length - 1]
    if spec.training.get("packing"):  # Packing sorts by length, so the rows that share a slot have to come last.
        masked = [worst.length // 2, worst.length - worst.length // 2] * worst.rows
    return [("warm-up", typical), ("typical", typical), ("worst", full), ("worst-masked", masked)]


def synthetic_rows(lengths: Sequence[int], config: Any) -> list[Encoded]:
    """Rows with every token supervised, which is the most that a fused loss can cost."""
    span = config.get_text_config().vocab_size - 3
    rows = ([3 + (7919 * (row + 1) * (at + 1)) % span for at in range(length)] for row, length in enumerate(lengths))
    return [Encoded(input_ids=ids, labels=ids) for ids in rows]


def in_order(spec: TrainerSpec) -> TrainerSpec:
    """The trainer, taking its rows as they are given. Only SFTConfig has `shuffle_dataset`, which is off unless set."""
    unshuffled = {"shuffle_dataset": False} if "shuffle_dataset" in spec.training else {}
    return spec.with_training(train_sampling_strategy="sequential", **unshuffled)


def run_window(
    spec: TrainerSpec,
    model: Any,
    tokenizer: Any,
    schedule: Schedule,
    observer: Observer,
    on_built: Callable[[Any], None] | None = None,
    validation_lengths: Sequence[int] = (),
) -> None:
    # From the second micro-batch on, gradients are already held; a third adds nothing.
    micro_batches = min(spec.training.get("gradient_accumulation_steps", 1), 2)
    spec = in_order(spec).with_training(
        **BRIEF,
        gradient_accumulation_steps=micro_batches,
        max_steps=len(schedule),
        eval_on_start=False,
        auto_find_batch_size=False,
    )
    train = synthetic_rows([n for _, lengths in schedule for n in [*lengths] * micro_batches], model.config)
    longest = max(n for _, lengths in schedule for n in lengths)
    evaluation = synthetic_rows([longest] * 2 * spec.training["per_device_eval_batch_size"], model.config)
    with tempfile.TemporaryDirectory() as output:
        observer.enter("attach")
        trainer = build_trainer(spec, model, tokenizer, train, evaluation, Path(output), only_shapes=True)
        if on_built:
            on_built(trainer)
        announce_phases(trainer, [step for step, _ in schedule], observer)
        trainer.train()
        trainer.evaluate()
        if trainer.compute_metrics and validation_lengths:
            # A metrics function makes the trainer keep every row's logits, so here the number of rows matters.
            rows = synthetic_rows([min(length, longest) for length in validation_lengths], model.config)
            trainer.evaluate(Dataset.from_list(rows))
        observer.enter("save")
        trainer.save_model(output)


def announce_phases(trainer: Any, steps: Sequence[Step], observer: Observer) -> None:
    shape = None

    def enter(phase: Phase) -> None:
        observer.enter(phase, steps[min(trainer.state.global_step, len(steps) - 1)], shape)

    def training_step(call: Callable[..., Any], model: Any, inputs: Any, *args: Any, **kwargs: Any) -> Any:
        nonlocal shape
        shape = _shape_of(inputs)
        enter("forward")
        loss = call(model, inputs, *args, **kwargs)
        enter("optimizer")
        return loss

    def backward(call: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        enter("backward")
        return call(*args, **kwargs)

    def prediction_step(call: Callable[..., Any], model: Any, inputs: Any, *args: Any, **kwargs: Any) -> Any:
        observer.enter("evaluation", None, _shape_of(inputs))
        return call(model, inputs, *args, **kwargs)

    trainer.training_step = functools.partial(training_step, trainer.training_step)
    trainer.prediction_step = functools.partial(prediction_step, trainer.prediction_step)
    trainer.accelerator.backward = functools.partial(backward, trainer.accelerator.backward)


def _shape_of(inputs: Any) -> Shape:
    rows, length = inputs["input_ids"].shape
    return Shape(rows=rows, length=length)


T = TypeVar("T")

Pass = Callable[[Sequence[int]], Any]
"""One forward and backward pass over rows of these lengths. It returns the collated batch."""


class _Finished(BaseException):
    """Not an Exception, which a trainer might swallow."""


def inside_training(trainer: Any, work: Callable[[Pass], T]) -> T:
    """Run `work` in place of the first step: only by then are autocast, checkpointing and the optimizer set up."""
    step, results = trainer.training_step, []

    def first_step(model: Any, *_: Any, **__: Any) -> None:
        def one_pass(lengths: Sequence[int]) -> Any:
            batch = trainer.data_collator(synthetic_rows(lengths, trainer.model.config))
            step(model, batch, (batch["labels"] != IGNORED).sum().to(trainer.args.device))
            return batch

        results.append(work(one_pass))
        raise _Finished

    trainer.training_step = first_step
    with contextlib.suppress(_Finished):
        trainer.train()
    return results[0]
