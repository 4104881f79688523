"""A measured training step on the largest batch that the recipe allows must leave a reserve free on the target."""

import pytest

from pytest_qlora import GiB, MiB, checks, faults


@pytest.mark.contract("memory-ledger")
@pytest.mark.control(faults.StopAfterLoad(), violates="reserve.window")
@pytest.mark.control(faults.Ballast(leaving=512 * MiB), violates="reserve.overage")
def test_worst_step_leaves_the_reserve(memory):
    assert checks.leaves_reserve(memory, reserve=2 * GiB)
