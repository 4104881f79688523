"""The fixture of the adapter-files contract."""

import pytest

from pytest_qlora.lab.faults import Fault
from pytest_qlora.lab.lab import Lab
from pytest_qlora.subjects.adapter_files.evidence import AdapterFiles
from pytest_qlora.subjects.adapter_files.measure import audit_candidate


@pytest.fixture
def adapter_files(_lab: Lab, planted: Fault | None) -> AdapterFiles:
    """The candidate's tensors, config and tokenizer, compared with what the base's architecture requires."""
    return audit_candidate(_lab, planted)
