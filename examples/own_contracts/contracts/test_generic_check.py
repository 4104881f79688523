"""A generic check: any condition on the evidence, with a code that a control can name."""

import pytest

from pytest_qlora import checks, faults


@pytest.mark.contract("task-floor")
@pytest.mark.control(faults.ZeroedAdapter(), violates="task.below_floor")
def test_task_reaches_the_floor(cohorts):
    score = cohorts["task"].adapter_score
    assert checks.that(score, holds=score >= 0.5, code="task.below_floor", claim="half the task's rows are right")
