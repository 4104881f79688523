"""In a fresh interpreter, plain PEFT must load the package on the same base and give the answers that were judged."""

import pytest

from pytest_qlora import checks, faults


@pytest.mark.contract("clean-load")
@pytest.mark.control(faults.OtherBase(), violates="load.base_fingerprint")
@pytest.mark.control(faults.ChangedByte(), violates="load.file_hash")
@pytest.mark.control(faults.WrongWeights(), violates="load.outputs")
def test_package_loads_as_judged(package):
    assert checks.loads_cleanly(package)
