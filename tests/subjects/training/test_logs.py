"""The health check on the trainer_state.json of a training that ran elsewhere."""

import json
import math
import random

import pytest

from pytest_qlora import checks
from pytest_qlora.core.errors import BadInput
from pytest_qlora.subjects.training.measure import find_state, read_history
from tests.support.verdicts import codes, warned

NAN = math.nan


@pytest.fixture
def judge(tmp_path):
    def run(change=lambda step: {}, steps=range(1, 101), seed=0, **state):
        noise = random.Random(seed)
        history = [
            {"step": step, "loss": 1 + math.exp(-step / 20) + noise.gauss(0, 0.1), "grad_norm": 0.6} | change(step)
            for step in steps
        ]
        (tmp_path / "trainer_state.json").write_text(json.dumps({"log_history": history} | state))
        return checks.trains_healthily(read_history(find_state(tmp_path), 1.0), validation_rise=0.10, slowdown=2)

    return run


def overfitting(step):
    return {} if step % 10 else {"eval_loss": 1 + abs(step - 40) / 100}


@pytest.mark.parametrize(
    ("change", "code"),
    [
        (lambda step: {"loss": NAN} if step == 50 else {}, "not_finite"),
        (lambda step: {"loss": 0.0, "grad_norm": NAN} if step > 50 else {}, "not_finite"),
        (lambda step: {"loss": 0.0, "grad_norm": None} if step > 50 else {}, "not_finite"),
        (lambda step: {"grad_norm": "NaN"} if step > 90 else {}, "not_finite"),
        (lambda step: {"loss": 0.0, "grad_norm": 0.0}, "no_signal"),
        (lambda step: {"grad_norm": 0.0}, "no_gradient"),
        (lambda step: {"loss": 2.5}, "loss_stuck"),
        (lambda step: {"loss": 2.5 + random.Random(step).gauss(0, 0.05)}, "loss_stuck"),
        (lambda step: {"loss": 0.001 / step}, "loss_too_low"),
        (lambda step: {"loss": 1 + step / 10}, "loss_rising"),
        (lambda step: {"grad_norm": 40.0}, "always_clipped"),
        (overfitting, "validation_rising"),
        (lambda step: {"train_runtime": step + 1.5 * max(0, step - 60)}, "slowdown"),
    ],
)
def test_each_finding_names_its_cause(judge, change, code):
    verdict = judge(change)
    assert codes(verdict) == {f"health.{code}"}
    assert ";" in verdict.headline


@pytest.mark.parametrize("steps", [range(1, 101), range(10, 2000, 10), range(500, 5000, 500), range(1, 9)])
def test_healthy_logs_hold_however_often_they_were_written(judge, steps):
    assert all(judge(steps=steps, seed=seed) for seed in range(50))


@pytest.mark.parametrize(
    ("change", "warnings"),
    [
        (lambda step: {"grad_norm": math.inf} if step < 3 else {}, {"health.overflow"}),
        (lambda step: {"grad_norm": 2.0}, {"health.always_clipped"}),
        (lambda step: {"loss": 0.0, "grad_norm": 1e-4} if step > 80 else {}, set()),
        (lambda step: {"train_runtime": step + 500 * (step > 90)}, set()),
    ],
)
def test_patterns_that_healthy_runs_also_show_are_not_violations(judge, change, warnings):
    verdict = judge(change)
    assert (codes(verdict), warned(verdict)) == (set(), warnings)


def test_a_run_that_kept_its_best_checkpoint_only_warns(judge):
    verdict = judge(overfitting, best_model_checkpoint="out/checkpoint-40")
    assert (codes(verdict), warned(verdict)) == (set(), {"health.validation_rising"})


def test_an_empty_or_damaged_log(judge):
    assert judge(steps=[]).status == "inconclusive"
    with pytest.raises(BadInput, match="entry 1 of log_history"):
        judge(lambda step: {"loss": "low"})


@pytest.mark.end_to_end
def test_the_command_names_skipped_steps_and_a_slowdown_in_a_trainers_folder(judge, qlora, tmp_path):
    judge(lambda step: {"train_runtime": step + 1.5 * max(0, step - 60), "grad_norm": math.inf if step < 3 else 0.6})
    ran = qlora("health", tmp_path, "--json")
    assert (ran.code, ran.codes, ran.warned) == (1, {"health.slowdown"}, {"health.overflow"})
