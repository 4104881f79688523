"""A probe: a function of yours that gets the tuned model, in a worker process. Its result is cached."""

import pytest

from pytest_qlora import checks, faults


@pytest.mark.contract("tune-is-live")
@pytest.mark.control(faults.ZeroedAdapter(), violates="tune.inert")
def test_tune_moves_the_logits(probe):
    shift = probe("probes.py:logit_shift", prompt="Route: my parcel never came")
    assert checks.that(shift, holds=shift > 0.01, code="tune.inert", claim="the adapter moves a logit by over 0.01")
