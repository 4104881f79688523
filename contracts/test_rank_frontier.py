"""Unless the recipe's rank is the lowest tried, it must beat every lower rank on validation rows."""

import pytest

from pytest_qlora import checks, faults


@pytest.mark.contract("rank-frontier")
@pytest.mark.control(faults.PaddedRank(), violates="rank.unjustified")
def test_rank_earns_its_memory(frontier):
    assert checks.justifies_rank(frontier, on="task", noise=0.01)
