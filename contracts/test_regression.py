"""What the base did well must survive the fine-tune.

About 100 rows a cohort support limits of 10 to 15 points. Tighter limits need more rows: where base and adapter
disagree on one row in ten, 5 points need about 200 rows and 2 points about 1,100, and both only if nothing was lost.
An inconclusive result says how many rows would decide it.
"""

import pytest

from pytest_qlora import checks, faults


@pytest.mark.contract("regression")
@pytest.mark.parametrize(("name", "limit"), [("safety", 0.15), ("language", 0.15), ("format", 0.15)])
@pytest.mark.control(faults.ScrambledAdapter(), violates="regression.breach")
def test_protected_cohort_holds(cohorts, name, limit):
    assert checks.does_not_regress(cohorts[name], by_more_than=limit)
