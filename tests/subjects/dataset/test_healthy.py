"""The four contracts hold, and each control is caught, for recipes that have nothing wrong with them."""

import pytest

from tests.support import tiny

CONTRACTS = ["data", "label-masks", "training-health", "resume"]
CLASSIC = {"trainer": {"build": "training/classic.py:build_trainer"}}
RECIPES = {
    "classic, pad is EOS": CLASSIC | {"training": {"pad_token": "<end>"}},
    "batch 1": {"training": {"per_device_train_batch_size": 1, "gradient_accumulation_steps": 3}},
    "packing": {"training": {"packing": True, "max_length": 32}},
    "16-bit LoRA, padding-free": {"quantization": None, "training": {"padding_free": True}},
    "lowest rank": {"lora": {"r": 1, "target_modules": ["q_proj"], "layers_to_transform": [0]}},
    "paged, pad is EOS": {"training": {"optim": "paged_adamw_8bit", "pad_token": "<end>"}},
    "bf16": {"base": {"dtype": "bfloat16"}, "training": {"learning_rate": 2e-5}},
    "whole rows": {"training": {"completion_only_loss": False}},
    "DoRA and a saved head": {"lora": {"use_dora": True, "modules_to_save": ["lm_head"]}},
    "as tutorials have it": {
        "lora": {"lora_dropout": 0.1},
        "data": {"validation": "validation.jsonl"},
        "probe": {"steps": 16},
        "training": {
            "learning_rate": 2e-5,
            "warmup_steps": 100,
            "lr_scheduler_type": "cosine",
            "max_grad_norm": 0.3,
            "activation_checkpointing": True,
            "neftune_noise_alpha": 5.0,
        },
    },
}


def unshown(outcome):
    results = outcome.receipt["predicate"]["results"]
    return {(r["contract"], r["control"]): r["status"] for r in results if r["status"] not in ("held", "caught")}


@pytest.mark.thorough
def test_the_contracts_hold_and_their_controls_are_caught(project):
    project.use(*CONTRACTS)
    outcome = project.run()
    assert (outcome.code, unshown(outcome)) == (0, {}), outcome.text
    assert len(outcome.receipt["predicate"]["results"]) == 12
    masks = outcome.evidence("LabelMasks")[0]
    assert (masks["rows_trained"], masks["supervised_tokens"]) == (600, 1200)
    assert "warning: masks" not in outcome.text


@pytest.mark.slow
@pytest.mark.parametrize("name", RECIPES)
def test_a_healthy_recipe_passes(project, name):
    project.write_rows("validation.jsonl", tiny.rows("sort", 500, 32))
    for table, changes in RECIPES[name].items():
        if changes is None:
            del project.recipe[table]
        else:
            project.recipe[table] |= changes
    project.use(*CONTRACTS)
    outcome = project.run()
    idle = {("label-masks", "UnmaskedPrompts"): "not_applicable"} if name == "whole rows" else {}
    assert unshown(outcome) == idle, outcome.text
