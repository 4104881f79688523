"""The merged model, once saved and loaded again, must behave like the adapter that was judged."""

import pytest

from pytest_qlora import checks, faults


@pytest.mark.contract("merge")
@pytest.mark.control(faults.LostTune(), violates="merge.lost")
@pytest.mark.control(faults.AppliedTwice(), violates="merge.applied_twice")
def test_merge_keeps_the_tune(merged):
    assert checks.merges_faithfully(merged, drift_at_most=0.25, scores_within=0.15)
