"""Batches must not be mostly padding, and few rows may be cut off at the recipe's `max_length`.

The limits are shares: of the tokens for padding, and of the rows for truncation.
"""

import pytest

from pytest_qlora import checks, faults


@pytest.mark.contract("activation-shapes")
@pytest.mark.control(faults.PaddedOutRows(), violates="shapes.padding")
def test_batches_waste_little(shapes):
    assert checks.wastes_little(shapes, padding_at_most=0.65, truncated_at_most=0.05)
