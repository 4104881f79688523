"""This machine must be able to run what the recipe asks for, with the library versions in `[environment] lock`."""

import pytest

from pytest_qlora import checks, faults


@pytest.mark.contract("environment")
@pytest.mark.control(faults.OtherLock(), violates="environment.lock")
def test_the_stack_works(environment):
    assert checks.can_train(environment)
