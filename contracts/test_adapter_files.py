"""The adapter's files must be complete and fit its base, and its weights must be finite and not all zero."""

import pytest

from pytest_qlora import checks, faults


@pytest.mark.contract("adapter-files")
@pytest.mark.control(faults.RenamedKeys(), violates="adapter.renamed_keys")
@pytest.mark.control(faults.NonFiniteWeight(), violates="adapter.not_finite")
def test_adapter_files_are_sound(adapter_files):
    assert checks.files_are_sound(adapter_files)
