"""The live base, in pytest's own process. Each test gets a fresh one, so the control can damage it."""

import pytest

from pytest_qlora import checks, faults


@pytest.mark.contract("finite-base")
@pytest.mark.control(faults.NonFiniteWeight(), violates="base.not_finite")
def test_quantized_base_gives_finite_logits(quantized_model, planted):
    if planted:
        quantized_model.get_input_embeddings().weight.data.fill_(float("nan"))
    logits = quantized_model(quantized_model.dummy_inputs["input_ids"].to(quantized_model.device)).logits
    broken = int((~logits.isfinite()).sum())
    assert checks.that(broken, holds=broken == 0, code="base.not_finite", claim="every logit of the base is finite")
