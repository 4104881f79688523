"""A run that is stopped and resumed from a checkpoint must end where the uninterrupted one does."""

import pytest

from pytest_qlora import checks, faults


@pytest.mark.contract("resume")
@pytest.mark.control(faults.RenamedCheckpoint(), violates="resume.adapter_lost")
def test_resumed_run_matches(resumed_run):
    assert checks.resumes_faithfully(resumed_run, within=0.02)
