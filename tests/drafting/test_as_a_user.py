"""Projects from `qlora init`, and the examples of one's own contract, really run on the tiny model."""

import json
import shutil
import subprocess
import sys
import tomllib

import pytest

from pytest_qlora.core.recipe import parse_recipe, read_tables
from pytest_qlora.lab.lab import Lab
from pytest_qlora.subjects.validation import library_problems
from tests.docs.situations import starters_in_the_tiny_models_words
from tests.drafting import look_alikes
from tests.support.project import REPOSITORY

pytestmark = pytest.mark.slow

PLAIN_TRL = """
import sys
from datasets import load_dataset
from peft import LoraConfig
from transformers import AutoModelForCausalLM, BitsAndBytesConfig
from trl import SFTConfig, SFTTrainer

quantization = BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4", bnb_4bit_use_double_quant=True)
rows = load_dataset("json", data_files="train.jsonl", split="train").map(
    lambda row: {
        "prompt": [{"role": "user", "content": row["prompt"]}],
        "completion": [{"role": "assistant", "content": row["completion"]}],
    }
)
trainer = SFTTrainer(
    model=AutoModelForCausalLM.from_pretrained(sys.argv[1], quantization_config=quantization),
    train_dataset=rows,
    peft_config=LoraConfig(r=4, lora_alpha=8, target_modules="all-linear", task_type="CAUSAL_LM"),
    args=SFTConfig("out", per_device_train_batch_size=16, max_steps=60, learning_rate=5e-3, use_cpu=True, bf16=False),
)
trainer.train()
trainer.save_model()
"""


def gate(project):
    result = project.pytester.runpytest_inprocess("gate/contracts")
    return result.ret, json.loads((project.root / "gate/qlora-out/receipt.json").read_text())["predicate"]


def test_an_adapter_of_a_plain_trl_script_is_held_until_it_has_a_task(project, qlora, tiny_base):
    subprocess.run([sys.executable, "-c", PLAIN_TRL, tiny_base], check=True, capture_output=True)
    assert qlora("init", "gate", "--adapter", "out").code == 0
    starters_in_the_tiny_models_words(project)

    code, receipt = gate(project)
    assert (code, receipt["decision"]) == (1, "HOLD")
    *of_the_task, of_the_package = receipt["reasons"]
    assert [reason.startswith("task-gain") and "[cohorts.task]" in reason for reason in of_the_task] == [True] * 3
    # Outside its task this adapter answers as the base does, so nothing yet tells it from an empty one.
    assert of_the_package.startswith("clean-load, control WrongWeights: escaped")

    with (project.root / "gate/qlora.toml").open("a") as recipe:
        recipe.write('\n[cohorts.task]\ndata = "../task.jsonl"\nmax_new_tokens = 3\n')
    code, receipt = gate(project)
    assert (code, receipt["decision"], receipt["reasons"]) == (0, "PROMOTE", [])


def test_the_libraries_accept_what_is_carried_over(project, qlora, tiny_base):
    for name in ("AXOLOTL", "LLAMA_FACTORY", "TRL"):
        project.write("config.yaml", getattr(look_alikes, name))
        assert qlora("init", name, "--from", "config.yaml", "--base", tiny_base).code == 0
        file = project.root / name / "qlora.toml"
        assert library_problems(Lab(parse_recipe(read_tables(file), file))) == []


def test_each_contract_of_ones_own_holds_and_catches_its_control(project):
    example = REPOSITORY / "examples/own_contracts"
    project.use()
    shutil.copytree(example / "contracts", project.root / "contracts", dirs_exist_ok=True)
    shutil.copy(example / "probes.py", project.root)
    project.recipe["gate"] = tomllib.loads((example / "qlora.toml").read_text())["gate"]
    project.recipe["cohorts"] = {"task": project.recipe["cohorts"]["task"]}
    outcome = project.run()
    assert outcome.code == 0, outcome.text
    assert [result["status"] for result in outcome.receipt["predicate"]["results"]] == ["held", "caught"] * 4
