"""The fixture of the merge contract."""

import pytest

from pytest_qlora.lab.faults import Fault
from pytest_qlora.lab.lab import Lab
from pytest_qlora.subjects.merge.evidence import Merged
from pytest_qlora.subjects.merge.measure import merged_model


@pytest.fixture
def merged(_lab: Lab, planted: Fault | None) -> Merged:
    """The candidate merged, saved and reloaded in another process: its `path`, its drift and its `cohorts`."""
    return merged_model(_lab, planted)
