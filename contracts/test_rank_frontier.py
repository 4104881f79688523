"""A rank above the lowest must earn its memory on validation rows."""

import pytest

from pytest_qlora import checks, faults


@pytest.mark.contract("rank-frontier")
@pytest.mark.control(faults.PaddedRank(), violates="rank.unjustified")
def test_rank_earns_its_memory(frontier):
    assert checks.justifies_rank(frontier, on="task", noise=0.01)
