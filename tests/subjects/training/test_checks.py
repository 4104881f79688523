"""Verdicts of the checks on training health and resuming, from evidence built in the test."""

import math

import pytest

from pytest_qlora import checks
from pytest_qlora.subjects.training.evidence import Change, LoggedStep, ResumedStep, Resumption, RunHistory
from tests.support.verdicts import STEP, said

FALLING = [2 - step / 20 for step in range(20)]


def health(loss=FALLING, *, every=1, first=1, **changes):
    """Build a log. A keyword that names a step's field gives that field's values at the last steps."""
    columns = {"loss": loss, "grad_norm": [0.5] * len(loss)}
    columns |= {key: changes.pop(key) for key in list(changes) if key in LoggedStep.model_fields}
    steps = [{"step": first + every * at, "grad_norm": 0.5} for at in range(len(loss))]
    for key, values in columns.items():
        for step, value in zip(reversed(steps), reversed(values), strict=False):
            step[key] = value
    run = RunHistory(**{"origin": "trainer_state.json", "steps": steps, "max_grad_norm": 1} | changes)
    return said(checks.trains_healthily(run, validation_rise=0.25, slowdown=2))


def brief(before, after, **more):
    return {"origin": "brief run", "first_batch_loss": Change(before=before, after=after)} | more


def between(start, end, wobble=0.0, steps=20):
    """Return losses that alternate around one value in the first half, and around another in the second."""
    return [(start if at < steps / 2 else end) + wobble * (-1) ** at for at in range(steps)]


@pytest.mark.parametrize(
    ("changes", "expected"),
    [
        ({}, ""),
        ({"loss": []}, "?empty"),
        ({"loss": [1]}, ""),
        ({"loss": [2, math.nan], "validation_losses": {1: 1, 2: 9}}, "not_finite"),
        *(({"loss": [2, 0], "grad_norm": [norm]}, "not_finite") for norm in (None, math.nan)),
        ({"loss": [2, 1], "grad_norm": [None]}, ""),
        ({"loss": [2, 0]}, ""),
        ({"finite_weights": False}, "not_finite"),
        ({"finite_weights": True}, ""),
        ({"validation_losses": {5: math.nan}}, "not_finite"),
        ({"grad_norm": [math.inf] * 2}, "~overflow"),
        ({"grad_norm": [math.inf] * 3}, "not_finite"),
        ({"grad_norm": [math.inf, 1], "validation_losses": {1: 1, 2: 9}}, "validation_rising ~overflow"),
        ({"loss": [2, 0], "grad_norm": [0]}, "no_signal"),
        ({"grad_norm": [0] * 19}, ""),
        ({"grad_norm": [0] * 20}, "no_gradient"),
        ({"grad_norm": [0] * 20, "lora_modules": 2}, ""),
        ({"lora_modules": 2, "modules_without_gradient": ["layers.0.q"]}, "no_gradient"),
        ({"lora_modules": 2, "modules_without_gradient": ["vision_tower.q"]}, "~idle_tower"),
        ({"lora_modules": 1, "modules_without_gradient": ["vision_tower.q"]}, "no_gradient"),
        ({"lora_modules": 2, "modules_without_gradient": ["mlp.experts.0.up"]}, "~idle_experts"),
        *(({"accumulated_loss": Change(before=0.5, after=after)}, "") for after in (0.376, 0.749)),
        *(({"accumulated_loss": Change(before=0.5, after=after)}, "accumulation_scale") for after in (0.375, 0.75)),
        ({"accumulated_loss": Change(before=0, after=1)}, ""),
        ({"loss": [0.009, 0.001]}, "loss_too_low"),
        ({"loss": [0.01, 0.001]}, ""),
        ({"loss": [0] * 8}, ""),
        ({"loss": [0.5, 0, 0.5, 9, 9, 9]}, "loss_rising"),
        ({"loss": [1.21, 1.21, 0, *between(1, 1, 0.1, 397)]}, ""),
        ({"grad_norm": [math.inf] * 18 + [99] * 2}, "~overflow"),
        ({"seconds": [1] * 3 + [9] * 3 + [1] + [2] * 2}, ""),
        (
            {"loss": FALLING[:7], "seconds": [1, 1, 1, 1, 1, 9, 9], "first_batch_loss": Change(before=2, after=1)},
            "slowdown",
        ),
        ({"loss": [0.009] * 8 + [1], "origin": "brief run"}, "loss_too_low"),
        ({"loss": [0.009] * 7 + [1], "origin": "brief run"}, ""),
        ({"loss": [0.009], "first": 10}, "loss_too_low"),
        ({"loss": [0.009], "first": 11}, ""),
        ({"loss": [0.009, 0.001], "first": 20, "every": 980}, "loss_too_low"),
        ({"loss": [0.009, 0.001], "first": 21, "every": 979}, ""),
        (brief(4, 3.9997), "~loss_stuck"),
        (brief(4, 3.9995), ""),
        (brief(4, 3.961, largest_update=0.9e-5), "loss_stuck"),
        (brief(4, 3.959, largest_update=0.9e-5), ""),
        (brief(4, 3.961, largest_update=1.1e-5), ""),
        *((brief(before, after), "") for before, after in [(4, 8), (0.5, 1.5)]),
        *((brief(before, after), "loss_rising") for before, after in [(4, 8.01), (0.5, 1.51), (4, math.nan)]),
        ({"loss": between(1, 9), "origin": "brief run"}, ""),
        ({"loss": between(1, 9, steps=5)}, ""),
        ({"loss": between(1, 9, steps=6)}, "loss_rising"),
        *(({"loss": between(start, end)}, "loss_stuck") for start, end in [(2, 3), (0.5, 1), (2, 1.961)]),
        *(({"loss": between(start, end)}, "loss_rising") for start, end in [(2, 3.01), (0.5, 1.01)]),
        ({"loss": between(2, 1.959)}, ""),
        ({"loss": between(2, 2, steps=19)}, "~loss_stuck"),
        ({"loss": between(2, 2), "first": 50}, "loss_stuck"),
        ({"loss": between(2, 2), "first": 51}, "~loss_stuck"),
        ({"loss": between(2, 2), "first": 100, "every": 100}, "loss_stuck"),
        ({"loss": between(2, 2), "first": 101, "every": 100}, "~loss_stuck"),
        # Over four steps at each end, a wobble of 0.1 is a standard error of 0.0816.
        ({"loss": between(2, 1.79, 0.1, 16), "every": 2}, ""),
        ({"loss": between(2, 1.80, 0.1, 16), "every": 2}, "~loss_stuck"),
        ({"loss": between(2, 1.86, 0.1, 16), "every": 2}, "~loss_stuck"),
        ({"loss": between(2, 1.87, 0.1, 16), "every": 2}, "loss_stuck"),
        ({"loss": between(2, 4.44, 1, 16)}, "~loss_stuck"),
        ({"loss": between(2, 4.46, 1, 16)}, "loss_rising"),
        ({"loss": [1.6, 1.6] + [1] * 398}, ""),
        ({"loss": [1.21, 1.21, *between(1, 1, 0.1, 398)]}, ""),
        ({"loss": [1.19, 1.19, *between(1, 1, 0.1, 398)]}, "loss_stuck"),
        ({"grad_norm": [10] * 19}, "~always_clipped"),
        ({"grad_norm": [10.1] * 19}, "always_clipped"),
        ({"grad_norm": [99] * 18}, ""),
        ({"grad_norm": [1] * 20}, ""),
        ({"grad_norm": [5.1] * 20, "max_grad_norm": 0.5}, "always_clipped"),
        ({"grad_norm": [99] * 20, "max_grad_norm": 0}, ""),
        ({"loss": FALLING[:19], "grad_norm": [1000] * 19}, "~always_clipped"),
        ({"loss": FALLING[:4], "grad_norm": [1000.5] * 4}, "always_clipped"),
        ({"loss": FALLING[:3], "grad_norm": [9999] * 3}, ""),
        ({"validation_losses": {9: 2.5, 5: 2, 1: 9}}, ""),
        ({"validation_losses": {9: 2.5 + STEP, 5: 2, 1: 9}}, "validation_rising"),
        ({"validation_losses": {9: 3, 5: 2}, "best_step": 5}, "~validation_rising"),
        ({"validation_losses": {5: 0, 9: 0.01}}, ""),
        ({"validation_losses": {5: 0, 9: 0.011}}, "validation_rising"),
        ({"seconds": [1, 1, 1, 1, 2, 2]}, "slowdown"),
        ({"seconds": [1, 1, 1, 2, 2]}, ""),
        ({"loss": FALLING[:7], "seconds": [9, 1, 1, 1, 1, 2, 2], "origin": "brief run"}, "slowdown"),
        ({"seconds": [2, 2, 2, 2, 3.9, 3.9]}, ""),
        ({"seconds": [1, 1, 1, 1, 2, 2], "tokens": [5, 5, 5, 5, 6, 6]}, ""),
        ({"seconds": [1, 1, 1, 1, 1.5, 1.5], "tokens": [5, 5, 5, 5, 1, 1]}, ""),
        ({"seconds": [0.05] * 4 + [0.14] * 2}, ""),
        ({"seconds": [0.05] * 4 + [0.16] * 2}, "slowdown"),
        ({"seconds": [1] * 9 + [2] * 3}, "slowdown"),
        ({"seconds": [1] * 10 + [2] * 2}, ""),
    ],
    ids=str,
)
def test_each_training_history_gives_its_verdict(changes, expected):
    assert health(**changes) == expected


@pytest.mark.parametrize(
    ("changes", "expected"),
    [
        ({}, ""),
        ({"adapter_error": 0.011}, "adapter_lost"),
        ({"optimizer_error": 0.011}, "optimizer_lost"),
        ({"adapter_error": math.nan, "optimizer_error": math.nan}, "adapter_lost optimizer_lost"),
        ({"step": 1, "batches": "b"}, "restarted"),
        ({"batches": "b", "learning_rate": 2}, "data_order"),
        ({"learning_rate": 2}, "schedule"),
        ({"same_start": False}, "unseeded_init"),
        *(({"drift": drift}, "diverged") for drift in (0.25 + STEP, math.nan)),
        ({"drift": 1.5, "noise": 0.5}, ""),
        ({"drift": 1.5 + STEP, "noise": 0.5}, "diverged"),
        ({"restored_as": "float32"}, "~precision"),
        ({"uninterrupted": [], "resumed": []}, "?empty"),
    ],
    ids=str,
)
def test_each_resumption_gives_its_verdict(changes, expected):
    step = ResumedStep(step=3, batches="a", learning_rate=1, loss=1)
    again = step.model_copy(update={key: changes[key] for key in changes.keys() & ResumedStep.model_fields})
    fields = {"stopped_at": 2, "uninterrupted": [step], "resumed": [again], "same_start": True, "noise": 0}
    fields |= {"adapter_error": 0.01, "optimizer_error": 0.01, "drift": 0.25}
    fields |= {key: changes[key] for key in changes.keys() & Resumption.model_fields}
    assert said(checks.resumes_faithfully(Resumption(**fields), within=0.25)) == expected
