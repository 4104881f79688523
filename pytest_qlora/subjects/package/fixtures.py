"""The fixture of the clean-load contract."""

from collections.abc import Mapping

import pytest

from pytest_qlora.lab.faults import Fault
from pytest_qlora.lab.lab import Lab
from pytest_qlora.subjects.package.evidence import CleanLoad
from pytest_qlora.subjects.package.measure import clean_load


@pytest.fixture
def package(_lab: Lab, planted: Fault | None, _upcoming_faults: Mapping[str, list[object]]) -> CleanLoad:
    """What a fresh interpreter finds when it loads the packaged candidate."""
    return clean_load(_lab, planted, _upcoming_faults["package"])
