"""The training rows must fit `max_length`, not repeat or contradict each other, and not be in a held-out file.

Each limit is a share of the rows. Near duplicates, personal data and loose file permissions are only warnings until you
add `near_duplicates=`, `personal_data=` or `private_files=True`.
"""

import pytest

from pytest_qlora import checks, faults


@pytest.mark.contract("data")
@pytest.mark.control(faults.LeakedRows(), violates="data.leakage")
@pytest.mark.control(faults.OverlongRows(), violates="data.truncated")
def test_training_rows_are_sound(training_data):
    assert checks.data_is_sound(training_data, truncated=0.05, duplicates=0, conflicts=0, leaked=0)
