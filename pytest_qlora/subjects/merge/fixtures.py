"""The fixture of the merge contract."""

import pytest

from pytest_qlora.lab.faults import Fault
from pytest_qlora.lab.lab import Lab
from pytest_qlora.subjects.merge.evidence import Merged
from pytest_qlora.subjects.merge.measure import merged_model


@pytest.fixture
def merged(_lab: Lab, planted: Fault | None) -> Merged:
    """The candidate after merging, saving and reloading in another process, with its `path`, `fit` and `cohorts`."""
    return merged_model(_lab, planted)
