"""Every byte of the loaded base must be accounted for, and it must be quantized as the recipe says."""

import pytest

from pytest_qlora import checks, faults


@pytest.mark.contract("quantized-base")
@pytest.mark.control(faults.HalfAByteEach(), violates="base.unexplained")
@pytest.mark.control(faults.UnregisteredWeights(), violates="base.unexplained")
@pytest.mark.control(faults.UndeclaredQuantization(), violates="base.not_as_declared")
def test_every_byte_is_explained(quantized_base):
    assert checks.explains_its_bytes(quantized_base, within=0.01, quantized_share=0.80)
