"""The peak memory that is predicted before any weights are loaded must leave a reserve free on the target GPU."""

import pytest

from pytest_qlora import GiB, checks, faults


@pytest.mark.contract("preflight")
@pytest.mark.control(faults.NominalCapacity(), violates="preflight.nominal")
@pytest.mark.control(faults.OversizedRank(), violates="preflight.overage")
def test_prediction_leaves_the_reserve(preflight):
    assert checks.will_fit(preflight, reserve=2 * GiB)
