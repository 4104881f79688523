"""A generic check: any condition on the evidence, with a code that a control can name."""

import pytest

from pytest_qlora import checks, faults


@pytest.mark.contract("half-right")
@pytest.mark.control(faults.ZeroedAdapter(), violates="task.under_half")
def test_half_the_rows_are_right(cohorts):
    score = cohorts["task"].adapter_score
    assert checks.that(score, holds=score >= 0.5, code="task.under_half", claim="half the task's rows are right")
