"""The training loss must be finite and must change, and every LoRA module must learn."""

import pytest

from pytest_qlora import checks, faults


@pytest.mark.contract("training-health")
@pytest.mark.control(faults.NanLoss(), violates="health.not_finite")
@pytest.mark.control(faults.DeadModule(), violates="health.no_gradient")
@pytest.mark.control(faults.UnscaledLoss(), violates="health.accumulation_scale")
def test_training_is_healthy(training_run):
    assert checks.trains_healthily(training_run, validation_rise=0.10, slowdown=2)
