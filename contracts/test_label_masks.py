"""In the trainer's real batches, the loss must cover each answer and its stop token, and nothing else."""

import pytest

from pytest_qlora import checks, faults


@pytest.mark.contract("label-masks")
@pytest.mark.control(faults.UnmaskedPrompts(), violates="masks.prompt_supervised")
@pytest.mark.control(faults.MaskedStopToken(), violates="masks.stop_masked")
def test_only_answers_are_supervised(label_masks):
    assert checks.supervises_answers(label_masks, rows_lost=0.05)
