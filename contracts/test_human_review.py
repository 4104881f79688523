"""Reviewers must prefer this adapter's answers, without knowing which model wrote which answer."""

import pytest

from pytest_qlora import checks, faults


@pytest.mark.contract("human-review", needs="review")
@pytest.mark.control(faults.OtherAdaptersSheet(), violates="review.other_adapter")
def test_reviewers_prefer_the_adapter(review):
    assert checks.reviewers_prefer(review, win_rate_at_least=0.50, rating_loss_at_most=0.5)
