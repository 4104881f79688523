"""The rank frontier's control pads an adapter to a higher rank. That must not change what the adapter computes."""

import pytest

from pytest_qlora.core.integrity import Pinned
from pytest_qlora.data.adapter_files import read_adapter
from pytest_qlora.lab.evidence import Padding, PlantJob
from pytest_qlora.lab.jobs import ModelSpec
from tests.engine.test_shared_engine import ANSWERS, PROMPTS, adapter_on
from tests.support.shapes import save_random_model


@pytest.mark.parametrize(
    ("architecture", "lora"),
    [
        ("qwen3_moe", {}),
        pytest.param("llama", {"use_rslora": True, "rank_pattern": {"q_proj": 2}}, marks=pytest.mark.slow),
        pytest.param("llama", {"use_dora": True}, marks=pytest.mark.slow),
    ],
    ids=str,
)
@pytest.mark.thorough
def test_padding_changes_no_answer(tmp_path, architecture, lora):
    from pytest_qlora.engine.worker.engine import Engine
    from pytest_qlora.lab.worker.plant import plant

    base = Pinned(path=save_random_model(architecture, tmp_path / "base"), digest="")
    spec = ModelSpec(folder=base, device="cpu", dtype="float32")
    adapter, padded = adapter_on(spec, tmp_path / "adapter", r=4, **lora), tmp_path / "padded"
    plant(PlantJob(adapter=adapter, change="pad", padding=Padding(model=spec, rank=6), output=padded))
    assert read_adapter(padded).config["r"] == 6
    bare, low, high = (Engine(spec, to).log_likelihoods(PROMPTS, ANSWERS) for to in (None, adapter.path, padded))
    assert high == pytest.approx(low, abs=1e-5)
    assert bare != pytest.approx(low, abs=1e-2)
