"""Real classes with real chat templates, through the gate and through the shipped trainer."""

import json
import shutil

import pytest
import tomlkit
from typer.testing import CliRunner

from pytest_qlora import checks
from pytest_qlora.cli import build_app
from pytest_qlora.core.errors import BadInput
from pytest_qlora.subjects.quality.measure.cohorts import Cohorts
from pytest_qlora.subjects.serving.measure import servable
from tests.support.adapters import edit_config
from tests.support.families import FAMILIES
from tests.support.project import RECIPE

_ALWAYS = ["qwen3_5+text", "gpt_oss", "llama+tools"]
_OTHERS = [*FAMILIES, "qwen3+tools", "gemma4+tools", "glm4_moe+tools", "qwen3_thinking+thinks", "r1_distill+thinks"]
SHIPPING = ("adapter-files", "task-gain", "clean-load", "merge")


def qlora(*arguments):
    return CliRunner().invoke(build_app(), list(map(str, arguments)))


@pytest.mark.parametrize(
    "name",
    [pytest.param(name, marks=pytest.mark.thorough) for name in _ALWAYS]
    + [pytest.param(name, marks=pytest.mark.slow) for name in _OTHERS if name not in _ALWAYS],
)
def test_an_adapter_that_generate_finds_perfect_is_found_so(judging, name):
    outcome = judging(name, *SHIPPING).run()
    assert outcome.code == 0, outcome.text
    pairs = outcome.evidence("CohortScores")[0]["pairs"]
    assert [pair["adapter"]["score"] for pair in pairs] == [1] * 48


@pytest.mark.parametrize(
    ("name", "mode"),
    [
        pytest.param("qwen3_5", {"enable_thinking": False}, marks=pytest.mark.thorough),
        pytest.param("qwen3+thinks", {}, marks=pytest.mark.slow),
        pytest.param("llama+tools", None, marks=pytest.mark.slow),
        pytest.param("mistral3", None, marks=pytest.mark.slow),
    ],
)
def test_the_shipped_trainer_teaches_the_checkpoints_own_class(judging, name, mode):
    project = judging(name, "label-masks", "training-health", "task-gain", "clean-load")
    del project.recipe["adapter"]
    project.recipe |= {key: dict(RECIPE[key]) for key in ("quantization", "lora", "training", "data", "probe")}
    project.recipe["training"] |= {"max_length": 1024, "per_device_train_batch_size": 8, "max_steps": 120}
    project.recipe["training"]["learning_rate"] = 3e-3
    outcome = project.run()
    assert outcome.code == 0, outcome.text
    assert (outcome.evidence("CohortScores")[0].get("mode") or {}).get("chat_template_kwargs") == mode
    if FAMILIES[name.split("+")[0]].vision:
        assert b"language_model" in (project.candidate().path / "adapter_model.safetensors").read_bytes()


@pytest.mark.thorough
def test_the_mode_is_said_and_packaged(judging):
    project = judging("qwen3_5+text", "task-gain", "clean-load")
    outcome = project.run()
    assert 'asked with chat_template_kwargs = {"enable_thinking": false}, in which the served prompt' in outcome.text
    manifest = json.loads(next(project.root.glob("qlora-out/packages/*/qlora-package.json")).read_text())
    assert manifest["chat_template_kwargs"] == {"enable_thinking": False}
    assert manifest["model_class"] == "Qwen3_5ForCausalLM"


def test_a_row_outranks_its_table_which_outranks_the_base(judging):
    project = judging("qwen3+thinks")
    rows = [json.loads(line) for line in (project.root / "task.jsonl").read_text().splitlines()]
    project.write_rows("task.jsonl", [rows[0] | {"chat_template_kwargs": {"enable_thinking": True}}, *rows[1:]])
    project.recipe["base"]["chat_template_kwargs"] = {"enable_thinking": True}
    project.recipe["cohorts"]["task"]["chat_template_kwargs"] = {"enable_thinking": False}
    assert [bool(pair.base.reasoning) for pair in Cohorts(project.lab())["task"].pairs[:3]] == [True, False, False]


def test_a_variable_that_the_template_never_reads_is_refused(judging):
    project = judging("qwen3+thinks")
    project.recipe["base"]["chat_template_kwargs"] = {"enable_thinkin": False}
    with pytest.raises(BadInput, match=r'never reads "enable_thinkin".*enable_thinking'):
        project.lab()


@pytest.mark.thorough
def test_keys_of_the_text_class_are_refused_for_a_server_that_loads_the_whole(judging):
    project = judging("qwen3_5+text")
    for server, codes in (("vllm", ["serving.unbound"]), ("transformers", ["serving.unbound"]), ("peft", [])):
        project.recipe["serving"] = {"server": server}
        assert [found.code for found in checks.server_accepts(servable(project.lab())).violations] == codes


def test_an_adapter_with_an_unbound_tensor_is_never_scored(judging):
    project = judging("qwen3+thinks")
    adapter = project.recipe["adapter"]["path"] = shutil.copytree(project.recipe["adapter"]["path"], "adapter")
    edit_config(project.root / adapter, target_modules=["q_proj"])
    with pytest.raises(BadInput, match="24 tensors of the adapter would bind to nothing"):
        Cohorts(project.lab())["task"]


@pytest.mark.parametrize("media", [{"images": ["cat.png"]}, {"image": "cat.png"}])
def test_rows_with_images_are_refused(judging, media):
    project = judging("qwen3+thinks")
    project.write_rows("task.jsonl", [{"prompt": "What is this?", "completion": "A cat"} | media])
    with pytest.raises(BadInput, match="only text is read"):
        project.lab()


@pytest.mark.thorough
def test_init_picks_the_scorer_of_calls_and_takes_any_harmless_label(project, family):
    folder = shutil.copytree(family("llama+tools"), project.root / "tune")
    edit_config(folder / "adapter", task_type="SEQ_2_SEQ_LM")
    result = qlora("init", "gate", "--adapter", folder / "adapter", "--task", folder / "task.jsonl")
    assert result.exit_code == 0, result.output
    task = tomlkit.parse((project.root / "gate" / "qlora.toml").read_text())["cohorts"]["task"]
    assert task["scorer"] == "tool_calls"
    assert "max_new_tokens" not in task


@pytest.mark.thorough
def test_plan_takes_a_checkpoint_that_has_no_causal_class(project, family):
    result = qlora("plan", family("mistral3") / "base", "--gpu", "L4", "--json")
    assert result.exit_code == 0, result.output
