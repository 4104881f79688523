"""The adapter on disk must be whole, alive and loadable on its base."""

import pytest

from pytest_qlora import checks, faults


@pytest.mark.contract("adapter-files")
@pytest.mark.control(faults.RenamedKeys(), violates="adapter.renamed_keys")
@pytest.mark.control(faults.NonFiniteWeight(), violates="adapter.not_finite")
def test_adapter_files_are_sound(adapter_files):
    assert checks.files_are_sound(adapter_files)
