"""`qlora init --from`."""

import json
import os
from pathlib import Path

import pytest

from pytest_qlora.core.recipe import parse_recipe
from pytest_qlora.data.reader import read_rows
from tests.drafting.conftest import COMMIT, write, write_adapter
from tests.drafting.look_alikes import AXOLOTL, LLAMA_FACTORY, TRL

pytestmark = pytest.mark.usefixtures("hub")


@pytest.fixture
def init(qlora):
    return lambda text, *options: qlora("init", "gate", "--from", write(Path("config.yaml"), text), *options)


def left_behind(ran):
    lines = ran.text.partition("Not carried over")[2].partition("\n\n")[0].splitlines()[1:]
    return {key for line in lines for key in line.strip().partition(": ")[0].split(", ")}


def test_axolotl(init):
    ran = init(AXOLOTL)
    recipe = ran.recipe
    assert recipe["base"] == {"model": "acme/chat-1b", "revision": COMMIT}
    assert recipe["quantization"]["bnb_4bit_use_double_quant"]
    assert recipe["lora"] == {"r": 32, "lora_alpha": 16, "lora_dropout": 0.05, "target_modules": "all-linear"}
    assert recipe["data"] == {"train": "acme/tickets:train[:20%]", "columns": {"messages": "turns"}}
    wanted = {"per_device_train_batch_size": 2, "max_length": 4096, "learning_rate": 2e-4, "warmup_steps": 0.1}
    assert wanted.items() <= recipe["training"].items()
    assert left_behind(ran) == {
        *("trust_remote_code", "hub_model_id", "hf_token", "wandb_project", "xformers_attention"),
        *("gradient_checkpointing", "datasets[1]", "datasets[0].roles_to_train"),
    }
    assert "Memory figures describe our trainer" in ran.text
    assert "hf_secret" not in ran.text + Path("gate/qlora.toml").read_text()
    assert "memory-ledger" in recipe["gate"]["require"]


def test_llama_factory(init):
    entry = {"file_name": "t.json", "columns": {"prompt": "text", "response": "label"}}
    write(Path("data/dataset_info.json"), json.dumps({"tickets": entry}))
    write(Path("data/t.json"), "[]")
    ran = init(LLAMA_FACTORY)
    assert ran.recipe["lora"] == {"r": 16, "lora_alpha": 32, "target_modules": ["q_proj", "v_proj"]}
    assert ran.recipe["data"] == {"train": "../data/t.json", "columns": {"prompt": "text", "completion": "label"}}
    assert ran.recipe["base"]["dtype"] == "bfloat16"
    assert left_behind(ran) == {"dataset (identity)", "template", "max_samples", "output_dir"}


def test_trl_in_its_older_words(init):
    ran = init(TRL)
    wanted = {"max_length": 2048, "activation_checkpointing": False, "optim": "adamw_torch", "warmup_steps": 10}
    assert wanted.items() <= ran.recipe["training"].items()
    assert ran.recipe["lora"]["target_modules"] == "all-linear"
    assert ran.recipe["data"] == {"train": "acme/tickets:train_sft"}
    assert left_behind(ran) == {"push_to_hub"}


@pytest.mark.parametrize(
    ("text", "batch", "length", "epochs", "checkpointing", "double", "rank_and_alpha"),
    [
        ("base_model: acme/chat-1b\nadapter: qlora\nlora_r: 4\nlora_alpha: 2", 1, 512, 1, False, True, (4, 2)),
        ("model_name_or_path: acme/chat-1b\nquantization_bit: 4", 8, 2048, 3, True, True, (8, 16)),
        ("model_name_or_path: acme/chat-1b\nuse_peft: true\nload_in_4bit: true", 8, 1024, 3, True, False, (16, 32)),
    ],
)
def test_each_tool_has_its_own_defaults(init, text, batch, length, epochs, checkpointing, double, rank_and_alpha):
    ran = init(text)
    recipe, keys = (
        ran.recipe,
        ("per_device_train_batch_size", "max_length", "num_train_epochs", "activation_checkpointing"),
    )
    assert [recipe["training"][key] for key in keys] == [batch, length, epochs, checkpointing]
    assert recipe["quantization"]["bnb_4bit_use_double_quant"] is double
    assert (recipe["lora"]["r"], recipe["lora"]["lora_alpha"]) == rank_and_alpha
    assert "Add the training rows" in ran.text


@pytest.mark.parametrize(("given", "bf16"), [("", True), ("bf16: false", False), ("fp16: true", None)])
def test_trl_trains_in_bf16_unless_told_otherwise(init, given, bf16):
    assert init(f"model_name_or_path: acme/chat-1b\nuse_peft: true\n{given}").recipe["training"].get("bf16") is bf16


def test_axolotls_lora_is_not_in_4_bits_and_its_long_rows_are_dropped(init):
    ran = init("base_model: acme/chat-1b\nadapter: lora\nload_in_4bit: true\nlora_r: 4\nlora_alpha: 2")
    assert not ran.recipe.get("quantization")
    assert "load_in_4bit" in left_behind(ran)
    assert "trains on no row over 512 tokens" in " ".join(ran.text.split())


@pytest.mark.parametrize("history", [{}, {"history": "history"}])
def test_llama_factorys_rows_are_read_as_it_reads_them(init, history):
    columns = {"prompt": "instruction", "query": "input", "response": "output"} | history
    write(Path("data/dataset_info.json"), json.dumps({"tickets": {"file_name": "t.json", "columns": columns}}))
    row = {"instruction": "Sort.", "input": "b a", "output": "a b", "history": [["Hi", "Hello"]]}
    write(Path("data/t.json"), json.dumps([row, row | {"input": "", "history": []}]))
    data = parse_recipe(init(LLAMA_FACTORY).recipe, Path("gate/qlora.toml")).data
    said = [[turn["content"] for turn in row.messages] for row in read_rows(data.train, Path("gate"), data)]
    assert said == [["Hi", "Hello"] * bool(history) + ["Sort.\nb a", "a b"], ["Sort.", "a b"]]


def test_a_workflow_comes_with_a_warning_of_files_that_a_runner_will_lack(qlora, init):
    write_adapter(Path("out"))
    assert 'lack files outside this folder: adapter.path = "../out"' in " ".join(
        init(TRL, "--adapter", "out", "--workflow").text.split()
    )
    assert "will lack" not in qlora("init", ".", "--adapter", "out", "--workflow").text


def test_a_config_and_its_adapter_need_no_waiver(init):
    recipe = init(TRL.replace("load_in_4bit: true", ""), "--adapter", write_adapter(Path("out"))).recipe
    assert {"memory-ledger", "rank-frontier"} <= set(recipe["gate"]["require"])
    assert (recipe["adapter"], "quantization" in recipe) == ({"path": "../out"}, False)


def test_an_odd_key_stays_a_comment(init):
    ran = init(TRL + "\"x\\n[judge]\\nmodel = 'm'\\n\\e[2J\": 1")
    assert "judge" not in ran.recipe
    assert "\x1b" not in ran.text


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("", "not a YAML mapping"),
        ("a: [1", "line 1"),
        ("a: !!python/name:os.getcwd", "not plain YAML"),
        ("colour: red", "not a config of axolotl"),
        ("base_model: acme/chat-1b", "full fine-tune"),
        ("model_name_or_path: acme/chat-1b", "full fine-tune"),
        (AXOLOTL + "rl: dpo", "only supervised"),
        (LLAMA_FACTORY.replace("sft", "kto"), "only supervised"),
        (TRL + "beta: 0.1", "only supervised"),
        (TRL + "lora_r: many", "lora_r should be a whole number, not 'many'"),
        (TRL + "lora_r: true", "lora_r should be a whole number"),
        (TRL.replace("bfloat16", "int3"), "base.dtype"),
    ],
)
def test_a_config_that_cannot_be_used_writes_nothing(init, text, cause):
    ran = init(text)
    assert (ran.code, os.listdir()) == (2, ["config.yaml"])
    assert cause in ran.text


@pytest.mark.parametrize("given", [("--train", "rows.jsonl"), ()], ids=["as a flag", "in the config"])
def test_a_starter_row_that_was_trained_on_is_left_out(init, given):
    write(Path("rows.jsonl"), json.dumps({"instruction": "what is the capital of  Japan?", "output": "Tokyo"}))
    config = "model_name_or_path: acme/chat-1b\nuse_peft: true\n" + "dataset_name: rows.jsonl\n" * (not given)
    assert "Left out 1 starter row" in init(config, *given).text
    kept = Path("gate/fixtures/cohorts/knowledge.jsonl").read_text().splitlines()
    assert len(kept) == 299
    assert not any("capital of Japan" in line for line in kept)
