"""Fixtures for a judge's and for people's verdicts. Without its table, each is not applicable and needs nothing."""

import pytest

from pytest_qlora.lab.faults import Fault
from pytest_qlora.lab.lab import Lab
from pytest_qlora.subjects.preference.evidence import Judged, Reviewed
from pytest_qlora.subjects.preference.judge import judged
from pytest_qlora.subjects.preference.review import reviewed


@pytest.fixture
def judge(_lab: Lab, planted: Fault | None) -> Judged:
    """The verdicts of the `[judge]` model on base against candidate, each pair in both orders."""
    return judged(_lab, planted)


@pytest.fixture
def review(_lab: Lab, planted: Fault | None) -> Reviewed:
    """The candidate's review sheet, and the verdicts that `qlora review --import` has brought in."""
    return reviewed(_lab, planted)
