"""The log of a training that ran elsewhere."""

import math
from pathlib import Path
from typing import Any

from pytest_qlora.core import limits
from pytest_qlora.core.errors import BadInput
from pytest_qlora.core.evidence.runs import LoggedStep, RunHistory

STATE = "trainer_state.json"
_LARGEST_FLOAT32 = 3.41e38


def find_state(folder: Path) -> Path | None:
    """The folder's own, or else that of its last checkpoint."""
    if (folder / STATE).is_file():
        return folder / STATE
    saved = {file.parent.name.rpartition("-")[2]: file for file in folder.glob(f"checkpoint-*/{STATE}")}
    steps = [step for step in saved if step.isdecimal()]
    return saved[max(steps, key=int)] if steps else None


def load_state(file: Path) -> dict[str, Any]:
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
    state = load_state(file)
    steps: dict[int, LoggedStep] = {}
    validation: dict[int, float] = {}
    clock: tuple[int, float] | None = None
    # With several validation sets, each has its own key. The first stands for them.
    keys = (key for entry in state["log_history"] for key in entry if key.startswith("eval_") and key.endswith("_loss"))
    validation_key = min(keys, key=lambda key: key != "eval_loss", default="")
    for number, entry in enumerate(state["log_history"], start=1):
        try:
            step = int(float(entry.get("step", number)))
            if validation_key in entry:
                validation[step] = _number(entry[validation_key])
            if "loss" in entry:
                seconds = _optional(entry, "step_time")
                if (elapsed := _optional(entry, "train_runtime")) is not None:
                    if seconds is None and clock and step > clock[0] and elapsed > clock[1]:
                        seconds = (elapsed - clock[1]) / (step - clock[0])
                    clock = step, elapsed
                steps[step] = LoggedStep(
                    step=step,
                    loss=_number(entry["loss"]),
                    grad_norm=_optional(entry, "grad_norm"),
                    learning_rate=_optional(entry, "learning_rate"),
                    seconds=seconds,
                )
        except (TypeError, ValueError, OverflowError) as error:
            raise BadInput(f"{file}, entry {number} of log_history: {error}") from None
    best = str(state.get("best_model_checkpoint")).rpartition("-")[2]
    return RunHistory(
        origin="trainer_state.json",
        steps=[steps[step] for step in sorted(steps)],
        validation_losses=validation,
        # A checkpoint holds its own step's weights, whichever step was the best.
        best_step=int(best) if best.isdecimal() and not file.parent.name.startswith("checkpoint-") else None,
        max_grad_norm=max_grad_norm,
    )


def _number(value: Any) -> float:
    """Strict JSON has no NaN, so tools that rewrite a log put null in its place."""
    number = float("nan" if value is None else value)
    return math.inf if abs(number) > _LARGEST_FLOAT32 else number


def _optional(entry: dict[str, Any], key: str) -> float | None:
    return None if entry.get(key) is None else float(entry[key])
