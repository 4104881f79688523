"""Fixtures for the health of a training run and for resuming it."""

from collections.abc import Mapping

import pytest

from pytest_qlora.lab import candidate as candidates
from pytest_qlora.lab.evidence import TrainingLog
from pytest_qlora.lab.faults import Fault
from pytest_qlora.lab.lab import Lab
from pytest_qlora.subjects.training import measure
from pytest_qlora.subjects.training.evidence import Resumption, RunHistory


@pytest.fixture
def brief_run(_lab: Lab) -> TrainingLog:
    """The losses of the recipe's first `[probe] steps` steps."""
    return candidates.train_briefly(_lab, _lab.trainer, _lab.training_rows, "training briefly")[1]


@pytest.fixture
def training_run(_lab: Lab, planted: Fault | None, _upcoming_faults: Mapping[str, list[object]]) -> RunHistory:
    """The log in the `[adapter]`'s `trainer_state.json`, or else a run of the recipe's first `[probe] steps` steps."""
    return measure.run_history(_lab, planted, _upcoming_faults["training_run"])


@pytest.fixture
def resumed_run(_lab: Lab, planted: Fault | None, _upcoming_faults: Mapping[str, list[object]]) -> Resumption:
    """A few steps of the recipe, run once without stopping and once resumed from a checkpoint."""
    return measure.resumption(_lab, planted, _upcoming_faults["resumed_run"])
