"""The adapter must learn the intents and keep the rest."""

import pytest

from pytest_qlora import checks, faults


@pytest.mark.contract("task-gain")
@pytest.mark.control(faults.ZeroedAdapter(), violates="gain.too_small")
@pytest.mark.control(faults.TrainingRows(), violates="gain.not_held_out")
def test_intents_are_learnt(cohorts):
    assert checks.improves(cohorts["task"], by_at_least=0.30)


@pytest.mark.contract("regression")
@pytest.mark.parametrize("name", ["format", "knowledge", "language"])
@pytest.mark.control(faults.ScrambledAdapter(), violates="regression.breach")
def test_nothing_is_forgotten(cohorts, name):
    assert checks.does_not_regress(cohorts[name], by_more_than=0.15)


@pytest.mark.contract("habits")
@pytest.mark.control(faults.GivesTaskAnswers(), violates="regression.breach")
def test_intents_are_given_to_banking_queries_only(habits):
    assert checks.does_not_regress(habits["no_task_answers"], by_more_than=0.05)
