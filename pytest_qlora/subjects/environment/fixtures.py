"""The fixture of the environment contract."""

import pytest

from pytest_qlora.lab.faults import Fault
from pytest_qlora.lab.lab import Lab
from pytest_qlora.subjects.environment.evidence import Installation
from pytest_qlora.subjects.environment.measure import examine


@pytest.fixture
def environment(_lab: Lab, planted: Fault | None) -> Installation:
    """The results of trying the device and the libraries, and the versions that the lock file names."""
    recipe, lock = _lab.recipe, _lab.recipe.environment.lock
    if lock:
        _lab.note_input(lock)
    return examine(_lab.workers, recipe, recipe.path(lock) if lock else None, planted)
