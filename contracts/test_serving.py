"""The server must accept the adapter. If `[serving]` names a URL, that server must answer as the judged model did.

The time limits are loose enough for a small model on a CPU. Set them to what your users need.
"""

import pytest

from pytest_qlora import checks, faults


@pytest.mark.contract("serving")
@pytest.mark.control(faults.MisstatedRank(), violates="serving.scale")
def test_server_accepts_the_adapter(servable):
    assert checks.server_accepts(servable)


@pytest.mark.contract("serving")
@pytest.mark.control(faults.ServedBase(), violates="serving.like_the_base")
def test_server_gives_the_judged_answers(served):
    assert checks.serves_the_tune(served, scores_within=0.15)
    assert checks.serves_in_time(served, first_token_seconds=30, seconds_per_token=2, tokens_per_second=1)
