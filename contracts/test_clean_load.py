"""The package must load in a fresh interpreter, on the same base, and answer as it did when it was judged."""

import pytest

from pytest_qlora import checks, faults


@pytest.mark.contract("clean-load")
@pytest.mark.control(faults.OtherBase(), violates="load.base_fingerprint")
@pytest.mark.control(faults.ChangedByte(), violates="load.file_hash")
def test_package_loads_as_judged(package):
    assert checks.loads_cleanly(package)
