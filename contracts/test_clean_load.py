"""With plain PEFT in a fresh interpreter, the package must load on the same base and answer as it was judged to."""

import pytest

from pytest_qlora import checks, faults


@pytest.mark.contract("clean-load")
@pytest.mark.control(faults.OtherBase(), violates="load.base_fingerprint")
@pytest.mark.control(faults.ChangedByte(), violates="load.file_hash")
@pytest.mark.control(faults.WrongWeights(), violates="load.outputs")
def test_package_loads_as_judged(package):
    assert checks.loads_cleanly(package)
