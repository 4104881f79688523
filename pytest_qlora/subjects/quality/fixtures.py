"""The `cohorts` and `habits` fixtures."""

from collections.abc import Mapping

import pytest

from pytest_qlora.lab.faults import Fault
from pytest_qlora.lab.lab import Lab
from pytest_qlora.subjects.quality.evidence import CohortScores
from pytest_qlora.subjects.quality.measure.cohorts import Cohorts
from pytest_qlora.subjects.quality.measure.habits import Habits


@pytest.fixture
def cohorts(_lab: Lab, planted: Fault | None) -> Mapping[str, CohortScores]:
    """The scores of the base and the candidate on the same rows, by cohort name."""
    return Cohorts(_lab, planted)


@pytest.fixture
def habits(_lab: Lab, planted: Fault | None) -> Mapping[str, CohortScores]:
    """By habit name, whether the candidate keeps the habit on each general row where the base has it."""
    return Habits(_lab, planted)
