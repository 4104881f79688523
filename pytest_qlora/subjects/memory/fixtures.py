"""The fixtures of the memory-ledger, quantized-base, activation-shapes and paging contracts."""

import pytest

from pytest_qlora.lab.faults import Fault
from pytest_qlora.lab.lab import Lab
from pytest_qlora.subjects.memory import measure
from pytest_qlora.subjects.memory.evidence import Inventory, MemoryTrace, Paging, Shapes
from pytest_qlora.subjects.plan.measure import predicted_ledger


@pytest.fixture
def memory(_lab: Lab, planted: Fault | None) -> MemoryTrace:
    """The recipe's memory by phase, measured through its own trainer."""
    measured = measure.memory_ledger(_lab, planted)
    pace, forecast = measured.pace, _lab.workers.progress.forecast
    if forecast and pace and not planted and not _lab.recipe.adapter and _lab.candidate is None:
        forecast.training_ahead = pace.step_seconds * (pace.total_steps or 0)
    return measured if planted else measured.model_copy(update={"predicted": predicted_ledger(_lab)})


@pytest.fixture
def quantized_base(_lab: Lab, planted: Fault | None) -> Inventory:
    """The sizes of the loaded base's tensors, and the measured bytes that loading it took."""
    return measure.inventory(_lab, planted)


@pytest.fixture
def shapes(_lab: Lab, planted: Fault | None) -> Shapes:
    """The real batches of one epoch, and the memory that batches of several shapes need."""
    return measure.activation_shapes(_lab, planted)


@pytest.fixture
def paging(_lab: Lab, planted: Fault | None) -> Paging:
    """The step times and device memory of the paged optimizer, and of the same optimizer without paging."""
    return measure.paging(_lab, planted)
