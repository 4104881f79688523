"""This machine must really run what the recipe asks for, with the libraries that `[environment] lock` names."""

import pytest

from pytest_qlora import checks, faults


@pytest.mark.contract("environment")
@pytest.mark.control(faults.OtherLock(), violates="environment.lock")
def test_the_stack_works(environment):
    assert checks.can_train(environment)
