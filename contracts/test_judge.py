"""The model named in [judge] must prefer the adapter's answers to the base's, in whichever order it sees them."""

import pytest

from pytest_qlora import checks, faults


@pytest.mark.contract("judge", needs="judge")
@pytest.mark.control(faults.BaseAgainstItself(), violates="judge.win_rate")
@pytest.mark.control(faults.JudgePicksFirst(), violates="judge.win_rate")
@pytest.mark.control(faults.DivergedTune(), violates="judge.worse")
def test_judge_prefers_the_adapter(judge):
    assert checks.judge_prefers(judge, win_rate_at_least=0.60)
