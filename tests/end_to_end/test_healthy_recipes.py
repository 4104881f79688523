"""The shipped contracts must not cry wolf, and their controls must be caught, whatever the healthy recipe."""

import pytest

CLASSIC = {"trainer": {"build": "training/classic.py:build_trainer"}}
VARIANTS = {
    "classic trainer": CLASSIC,
    "batch 1": {"training": {"per_device_train_batch_size": 1, "gradient_accumulation_steps": 8}},
    "packing": {"training": {"packing": True, "per_device_train_batch_size": 8}},
    "checkpointing": {"training": {"activation_checkpointing": True}},
    "16-bit base": {"quantization": None},
    "paged optimizer": {"training": {"optim": "paged_adamw_8bit"}},
    "DoRA with a saved norm": {"lora": {"use_dora": True, "modules_to_save": ["norm"]}},
    "rsLoRA with patterns": {"lora": {"use_rslora": True, "rank_pattern": {"q_proj": 2}, "lora_alpha": 4}},
    "several seeds, default ranks": {"probe": {"seeds": [1, 2], "ranks": None}, "lora": {"r": 1, "lora_alpha": 4}},
}


@pytest.mark.parametrize(
    "variant", [name if name == "classic trainer" else pytest.param(name, marks=pytest.mark.slow) for name in VARIANTS]
)
@pytest.mark.thorough
def test_every_contract_holds_and_every_control_is_caught(project, variant):
    for table, changes in VARIANTS[variant].items():
        merged = project.recipe.pop(table) | (changes or {})
        if changes is not None:
            project.recipe[table] = {key: value for key, value in merged.items() if value is not None}
    project.use("memory-ledger", "rank-frontier", "task-gain", "regression", "quantized-base", "activation-shapes")
    outcome = project.gate()
    assert outcome.decision == "PROMOTE", outcome.reasons
