"""Fixtures for the scores of base and candidate."""

from collections.abc import Mapping

import pytest

from pytest_qlora.lab.faults import Fault
from pytest_qlora.lab.lab import Lab
from pytest_qlora.subjects.quality.evidence import CohortScores
from pytest_qlora.subjects.quality.measure.cohorts import Cohorts
from pytest_qlora.subjects.quality.measure.habits import Habits


@pytest.fixture
def cohorts(_lab: Lab, planted: Fault | None) -> Mapping[str, CohortScores]:
    """Paired scores of base and candidate, by cohort name."""
    return Cohorts(_lab, planted)


@pytest.fixture
def habits(_lab: Lab, planted: Fault | None) -> Mapping[str, CohortScores]:
    """By habit, whether the candidate keeps it on each general row where the base has it."""
    return Habits(_lab, planted)
