"""Fixtures for the training rows and their label masks."""

from collections.abc import Mapping

import pytest

from pytest_qlora.lab.faults import Fault
from pytest_qlora.lab.lab import Lab
from pytest_qlora.subjects.dataset import measure
from pytest_qlora.subjects.dataset.evidence import DataAudit, LabelMasks


@pytest.fixture
def training_data(_lab: Lab, planted: Fault | None) -> DataAudit:
    """The audit of the training rows, and of their overlap with validation rows and cohorts."""
    return measure.data_audit(_lab, planted)


@pytest.fixture
def label_masks(_lab: Lab, planted: Fault | None, _upcoming_faults: Mapping[str, list[object]]) -> LabelMasks:
    """The tokens that are supervised in one epoch of batches from the recipe's own trainer."""
    return measure.label_masks(_lab, planted, _upcoming_faults["label_masks"])
