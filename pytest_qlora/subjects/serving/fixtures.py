"""Fixtures for serving the adapter."""

import pytest

from pytest_qlora.lab.faults import Fault
from pytest_qlora.lab.lab import Lab
from pytest_qlora.subjects.serving import measure
from pytest_qlora.subjects.serving.evidence import Servable, Served


@pytest.fixture
def servable(_lab: Lab, planted: Fault | None) -> Servable:
    """The candidate's config and tensors, as the recipe's server would read them."""
    return measure.servable(_lab, planted)


@pytest.fixture
def served(_lab: Lab, planted: Fault | None) -> Served:
    """What the server at `[serving] url` answers on the cohorts, and how fast. This is never cached."""
    return measure.served(_lab, planted)
