"""Memory must go to real tokens, and the rows must fit the length that the recipe allows."""

import pytest

from pytest_qlora import checks, faults


@pytest.mark.contract("activation-shapes")
@pytest.mark.control(faults.PaddedOutRows(), violates="shapes.padding")
def test_batches_waste_little(shapes):
    assert checks.wastes_little(shapes, padding_at_most=0.65, truncated_at_most=0.05)
