"""The adapter must beat its base on rows that it was not trained on."""

import pytest

from pytest_qlora import checks, faults


@pytest.mark.contract("task-gain")
@pytest.mark.control(faults.ZeroedAdapter(), violates="gain.too_small")
@pytest.mark.control(faults.TrainingRows(), violates="gain.not_held_out")
def test_task_improves(cohorts):
    assert checks.improves(cohorts["task"], by_at_least=0.10)
