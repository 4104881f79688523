"""Measure a training's health, by a brief run or from a `trainer_state.json`, and measure resuming it."""

import heapq
import json
import math
import os
from collections.abc import Sequence
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from pytest_qlora.core import limits
from pytest_qlora.core.errors import BadInput, NotApplicable
from pytest_qlora.core.rows import sample_of
from pytest_qlora.lab.jobs import PinnedRows, TrainerSpec
from pytest_qlora.lab.lab import Lab, measure_together
from pytest_qlora.subjects.training.evidence import HealthJob, LoggedStep, ResumeJob, Resumption, RunHistory
from pytest_qlora.subjects.training.faults import DeadModule, NanLoss, RenamedCheckpoint, UnscaledLoss

STATE = "trainer_state.json"
_LARGEST_FLOAT32 = 3.41e38
_PLANTS: dict[type, tuple[Any, int]] = {
    NanLoss: ("nan", 2),
    DeadModule: ("dead module", 1),
    UnscaledLoss: ("unscaled loss", 1),
}
"""The name by which the worker knows each fault, and the number of steps that it needs to show."""
_STOP_AT, _RESUME_STEPS = 2, 4
_SKIPPED_IN_FP16 = 6
_VALIDATION_ROWS = 32


def run_history(lab: Lab, fault: object = None, upcoming: Sequence[object] = ()) -> RunHistory:
    """Read the `[adapter]`'s log if it has one, because that is the run being judged. Otherwise train briefly."""
    recipe = lab.recipe
    file = find_state(recipe.path(recipe.adapter.path)) if recipe.adapter else None
    # A run that is shorter than logging_steps leaves a log with no loss in it.
    if file and any("loss" in entry for entry in load_state(file)["log_history"]):
        lab.note_input(os.path.relpath(file, recipe.root))
        return _history_from_log(file, (recipe.training or {}).get("max_grad_norm", 1.0), fault)
    if recipe.adapter and (recipe.lora is None or recipe.data is None):
        raise NotApplicable(f"the adapter has no {STATE} with losses, and a brief run needs [lora] and [data]")
    return measure_together(lab, _health_job(lab, fault), [_health_job(lab, other) for other in upcoming])


def resumption(lab: Lab, fault: object = None, upcoming: Sequence[object] = ()) -> Resumption:
    """Measure stopping and resuming. The controls for the `upcoming` faults are measured in the same worker."""
    return measure_together(lab, _resume_job(lab, fault), [_resume_job(lab, other) for other in upcoming])


def find_state(folder: Path) -> Path | None:
    """Return the folder's `trainer_state.json`, or else its last checkpoint's, or else None."""
    if (folder / STATE).is_file():
        return folder / STATE
    saved = {file.parent.name.rpartition("-")[2]: file for file in folder.glob(f"checkpoint-*/{STATE}")}
    steps = [step for step in saved if step.isdecimal()]
    return saved[max(steps, key=int)] if steps else None


def load_state(file: Path) -> dict[str, Any]:
    """Parse a `trainer_state.json`. Raise BadInput unless it has a `log_history`."""
    try:
        state = limits.parse_json(limits.read_bytes(file, limits.GENERATED))
    except OSError as error:
        raise BadInput(f"cannot read {file}: {error.strerror}") from None
    except ValueError as error:
        raise BadInput(f"{file} is not valid JSON: {error}") from None
    history = state.get("log_history") if isinstance(state, dict) else None
    if not isinstance(history, list) or not all(isinstance(entry, dict) for entry in history):
        raise BadInput(f'{file} is no {STATE}: it has no "log_history" of objects')
    return dict(state)


def read_history(file: Path, max_grad_norm: float) -> RunHistory:
    """Read the logged steps and validation losses from a `trainer_state.json`."""
    state = load_state(file)
    steps: dict[int, LoggedStep] = {}
    validation: dict[int, float] = {}
    clock: tuple[int, float] | None = None
    # With several validation sets, each has its own key. Use "eval_loss" if it exists, and otherwise the first key.
    keys = (key for entry in state["log_history"] for key in entry if key.startswith("eval_") and key.endswith("_loss"))
    validation_key = min(keys, key=lambda key: key != "eval_loss", default="")
    for number, entry in enumerate(state["log_history"], start=1):
        try:
            step = int(float(entry.get("step", number)))
            if validation_key in entry:
                validation[step] = _loss_value(entry[validation_key])
            if "loss" in entry:
                seconds = _optional_float(entry, "step_time")
                if (elapsed := _optional_float(entry, "train_runtime")) is not None:
                    if seconds is None and clock and step > clock[0] and elapsed > clock[1]:
                        seconds = (elapsed - clock[1]) / (step - clock[0])
                    clock = step, elapsed
                steps[step] = LoggedStep(
                    step=step,
                    loss=_loss_value(entry["loss"]),
                    grad_norm=_optional_float(entry, "grad_norm"),
                    learning_rate=_optional_float(entry, "learning_rate"),
                    seconds=seconds,
                )
        except (TypeError, ValueError, OverflowError) as error:
            raise BadInput(f"{file}, entry {number} of log_history: {error}") from None
    best = str(state.get("best_model_checkpoint")).rpartition("-")[2]
    return RunHistory(
        origin="trainer_state.json",
        steps=[steps[step] for step in sorted(steps)],
        validation_losses=validation,
        # A checkpoint folder has the weights of its own step, even if another step was the best.
        best_step=int(best) if best.isdecimal() and not file.parent.name.startswith("checkpoint-") else None,
        max_grad_norm=max_grad_norm,
    )


def _history_from_log(file: Path, max_grad_norm: float, fault: object) -> RunHistory:
    """Read the history from a log. For NanLoss, first rewrite its last entries as Trainer would log a NaN."""
    if isinstance(fault, DeadModule | UnscaledLoss):
        raise NotApplicable(f"a {STATE} does not show single modules or accumulation")
    if not isinstance(fault, NanLoss):
        return read_history(file, max_grad_norm)
    state = load_state(file)
    for entry in [entry for entry in state["log_history"] if "loss" in entry][-3:]:
        entry.update(loss=0.0, grad_norm=math.nan)
    with TemporaryDirectory() as scratch:
        Path(scratch, STATE).write_text(json.dumps(state))
        return read_history(Path(scratch, STATE), max_grad_norm)


def _loss_value(value: Any) -> float:
    """Convert a logged loss to a float. Null means NaN, because tools that write strict JSON replace NaN with null."""
    number = float("nan" if value is None else value)
    return math.inf if abs(number) > _LARGEST_FLOAT32 else number


def _optional_float(entry: dict[str, Any], key: str) -> float | None:
    return None if entry.get(key) is None else float(entry[key])


def _health_job(lab: Lab, fault: object) -> HealthJob:
    data = lab.recipe.data
    if type(fault) in _PLANTS:
        plant, steps = _PLANTS[type(fault)]
        trainer = _brief_trainer(lab, steps, gradient_accumulation_steps=1, dataloader_drop_last=False)
        label = "training briefly (control)"
        return HealthJob(label=label, model=lab.model, trainer=trainer, rows=_two_short_rows(lab), plant=plant)
    trainer = _brief_trainer(lab, lab.recipe.probe.steps)
    held_out = sample_of(lab.rows(data.validation, data), _VALIDATION_ROWS) if data and data.validation else None
    return HealthJob(
        label="training briefly",
        model=lab.model,
        trainer=trainer,
        rows=_sample_rows(lab, trainer),
        validation=lab.pin(held_out) if held_out else None,
    )


def _resume_job(lab: Lab, fault: object) -> ResumeJob:
    planted = isinstance(fault, RenamedCheckpoint)
    # Two micro-batches a step are enough to test that a resumed run skips the right number of micro-batches.
    accumulation = min(lab.trainer.training.get("gradient_accumulation_steps", 1), 2)
    # A control needs only two steps: one to learn something, and one to show that it was lost.
    stop_at, steps = (1, 2) if planted else (_STOP_AT, _RESUME_STEPS)
    if lab.trainer.training.get("fp16"):  # fp16 may skip its first steps while it searches for a loss scale.
        stop_at, steps = stop_at + _SKIPPED_IN_FP16, steps + _SKIPPED_IN_FP16
    trainer = _brief_trainer(lab, steps, gradient_accumulation_steps=accumulation)
    return ResumeJob(
        label="stopping and resuming" + " (control)" * planted,
        model=lab.model,
        trainer=trainer.with_training(dataloader_drop_last=False) if planted else trainer,
        rows=_two_short_rows(lab) if planted else _sample_rows(lab, trainer),
        stop_at=stop_at,
        plant="rename keys" if planted else None,
    )


def _brief_trainer(lab: Lab, steps: int, **changes: Any) -> TrainerSpec:
    """Return the recipe's trainer, shortened to `steps` steps with at most a quarter of them as warm-up."""
    warmup = lab.trainer.training.get("warmup_steps", 0)  # A value below 1 is a share of the steps.
    return lab.trainer.with_training(max_steps=steps, warmup_steps=min(warmup, steps // 4), **changes)


def _sample_rows(lab: Lab, trainer: TrainerSpec) -> PinnedRows:
    """Sample as many training rows as the trainer's steps can use, from all over the file."""
    training = trainer.training
    a_step = training["per_device_train_batch_size"] * training.get("gradient_accumulation_steps", 1)
    wanted = training["max_steps"] * a_step * (32 if training.get("packing") else 2)
    return lab.pin(sample_of(lab.training_rows, max(wanted, 64)))


def _two_short_rows(lab: Lab) -> PinnedRows:
    """Return the two shortest training rows. A planted fault shows on any rows, so controls use the cheapest."""
    return lab.pin(heapq.nsmallest(2, lab.training_rows, key=lambda row: len(str([row.messages, row.tools]))))
