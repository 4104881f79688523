"""A paged optimizer must not slow training steps by more than the limit, where 0.25 means 25%.

Add `must_be_needed=True` to fail also when the run would fit in memory without paging.
"""

import pytest

from pytest_qlora import checks, faults


@pytest.mark.contract("paging")
@pytest.mark.control(faults.Untimed(), violates="paging.untimed")
@pytest.mark.control(faults.StalledOptimizer(), violates="paging.too_slow")
def test_paging_stays_within_its_budget(paging):
    assert checks.pages_within_budget(paging, p95_slower_by=0.25)
