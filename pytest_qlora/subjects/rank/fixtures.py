"""The fixture of the rank-frontier contract."""

import pytest

from pytest_qlora.lab.faults import Fault
from pytest_qlora.lab.lab import Lab
from pytest_qlora.subjects.rank.evidence import Frontier
from pytest_qlora.subjects.rank.measure import rank_frontier


@pytest.fixture
def frontier(_lab: Lab, planted: Fault | None) -> Frontier:
    """The scores and peak memory of the same brief training at several ranks."""
    return rank_frontier(_lab, planted)
