"""The window: a short run of the user's trainer, with a few steps, an evaluation and a save, divided into phases.

The ledger measures this run, and the planner traces it.
"""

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
"""The optimizer steps of a window, in order, each with the row lengths of one micro-batch."""
Pass = Callable[[Sequence[int]], Any]
"""A function that runs one forward and backward pass over rows of the given lengths, and returns their batch."""
T = TypeVar("T")


class Observer(Protocol):
    def enter(self, phase: Phase, step: Step | None = None, shape: Shape | None = None) -> None:
        """Note that the previous phase has ended and this one starts."""


def run_window(
    spec: TrainerSpec,
    model: Any,
    tokenizer: Any,
    schedule: Schedule,
    observer: Observer,
    on_built: Callable[[Any], None] | None = None,
    validation_lengths: Sequence[int] = (),
) -> None:
    """Train on `schedule`, evaluate and save, telling `observer` when each phase starts."""
    # Gradients are already held during the second micro-batch, so a third would need no more memory.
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


def worst_shape(spec: TrainerSpec, config: Any) -> Shape:
    length = spec.training["max_length"]
    # A model with learned positions cannot go beyond `n_positions`. Rotary positions have no such limit.
    return Shape(
        rows=spec.training["per_device_train_batch_size"], length=min(length, getattr(config, "n_positions", length))
    )


def typical_lengths(spec: TrainerSpec, worst: Shape, lengths: Sequence[int]) -> list[int]:
    """Return the row lengths of a typical micro-batch: even quantiles of `lengths`, or full rows with packing."""
    if spec.training.get("packing") or not lengths:
        return [worst.length] * worst.rows
    ordered = sorted(min(length, worst.length) for length in lengths)
    return [ordered[len(ordered) * (row + 1) // (worst.rows + 1)] for row in range(worst.rows)]


def standard_schedule(spec: TrainerSpec, worst: Shape, lengths: Sequence[int]) -> Schedule:
    """Return four steps: two typical ones, then the worst shape without and with an attention mask.

    The first step creates the optimizer's state, so the second shows a typical step after warm-up.
    """
    typical, full = typical_lengths(spec, worst, lengths), [worst.length] * worst.rows
    masked = [*full[1:], worst.length - 1]
    # Packing sorts rows by length, so the short rows that share a packed row have to come last.
    if spec.training.get("packing"):
        masked = [worst.length // 2, worst.length - worst.length // 2] * worst.rows
    return [("warm-up", typical), ("typical", typical), ("worst", full), ("worst-masked", masked)]


def synthetic_rows(lengths: Sequence[int], config: Any) -> list[Encoded]:
    """Make rows of these lengths with every token supervised, which is the costliest case for a fused loss."""
    span = config.get_text_config().vocab_size - 3
    rows = ([3 + (7919 * (row + 1) * (at + 1)) % span for at in range(length)] for row, length in enumerate(lengths))
    return [Encoded(input_ids=ids, labels=ids) for ids in rows]


def in_order(spec: TrainerSpec) -> TrainerSpec:
    """Return the trainer with shuffling turned off. Only SFTConfig has `shuffle_dataset`, which is off by default."""
    unshuffled = {"shuffle_dataset": False} if "shuffle_dataset" in spec.training else {}
    return spec.with_training(train_sampling_strategy="sequential", **unshuffled)


def announce_phases(trainer: Any, steps: Sequence[Step], observer: Observer) -> None:
    """Wrap the trainer's methods so that they tell `observer` when each phase starts."""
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


def inside_training(trainer: Any, work: Callable[[Pass], T]) -> T:
    """Run `work` in place of the first training step, when autocast, checkpointing and the optimizer are set up."""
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


class _Finished(BaseException):
    """Stops training early. It does not derive from Exception, because a trainer might catch that."""


def _shape_of(inputs: Any) -> Shape:
    rows, length = inputs["input_ids"].shape
    return Shape(rows=rows, length=length)
