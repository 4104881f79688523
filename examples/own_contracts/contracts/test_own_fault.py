"""A fault of your own: plain data, which `planted` hands to the control. For the candidate, `planted` is None."""

import shutil
from dataclasses import dataclass

import pytest

from pytest_qlora import checks


@dataclass(frozen=True)
class StrayFile:
    name: str


@pytest.mark.contract("no-optimizer-state")
@pytest.mark.control(StrayFile("optimizer.pt"), violates="files.stray")
def test_no_optimizer_state_is_left(candidate, planted, tmp_path):
    folder = shutil.copytree(candidate.path, tmp_path / "copy")
    if planted:
        (folder / planted.name).touch()
    stray = [file.name for file in folder.glob("*.pt")]
    assert checks.that(stray, holds=not stray, code="files.stray", claim="the adapter's folder has no .pt file")
