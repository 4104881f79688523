"""The whole shipped gate, on tiny trained models of other architectures than the example's."""

import shutil
import tomllib

import pytest

from tests.support import tiny
from tests.support.project import REPOSITORY
from tests.support.shapes import save_taught_model

pytestmark = pytest.mark.slow

GATE = tomllib.loads((REPOSITORY / "qlora.toml").read_text())["gate"]
WITHOUT_THEIR_TABLE = {"preflight", "paging"}


@pytest.mark.parametrize("architecture", ["qwen3", "gemma", "gemma2", "phi3", "qwen3_moe"])
def test_every_contract_holds_and_every_control_is_caught(project, architecture):
    project.recipe["base"]["model"] = str(save_taught_model(architecture, project.root / "base"))
    project.recipe["training"]["max_steps"] = 150
    # A base may know these skills only in part, and the usual 64 rows then cannot decide the limit.
    project.write_rows("safety.jsonl", tiny.rows("copy", 200, 376))
    project.write_rows("language.jsonl", tiny.rows("last", 200, 376))
    shutil.copytree(REPOSITORY / "contracts", project.root / "contracts", dirs_exist_ok=True)
    project.recipe["gate"] = GATE
    if architecture == "qwen3_moe":  # bitsandbytes leaves its fused experts as they are, and the gate says so.
        assert project.run("-k", "every_byte").reasons.startswith("quantized-base: base.left_unquantized")
        project.edit("contracts/test_quantized_base.py", "quantized_share=0.80", "quantized_share=0.10")
    outcome = project.gate()
    assert outcome.decision == "PROMOTE", outcome.reasons
    assert {name for name in GATE["require"] if "held" not in outcome.statuses(name)} == WITHOUT_THEIR_TABLE
