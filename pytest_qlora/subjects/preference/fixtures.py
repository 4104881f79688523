"""The `judge` and `review` fixtures.

If the recipe lacks a fixture's table, the fixture measures nothing and its contract is not applicable.
"""

import pytest

from pytest_qlora.lab.faults import Fault
from pytest_qlora.lab.lab import Lab
from pytest_qlora.subjects.preference.evidence import Judged, Reviewed
from pytest_qlora.subjects.preference.judge import judged
from pytest_qlora.subjects.preference.review import reviewed


@pytest.fixture
def judge(_lab: Lab, planted: Fault | None) -> Judged:
    """The `[judge]` model's choices between the base's and the candidate's answers, with each pair in both orders."""
    return judged(_lab, planted)


@pytest.fixture
def review(_lab: Lab, planted: Fault | None) -> Reviewed:
    """The candidate's review sheet, and the verdicts that `qlora review --import` has stored."""
    return reviewed(_lab, planted)
