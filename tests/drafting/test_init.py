"""`qlora init`, alone and with `--adapter`."""

import json
import os
import runpy
import tomllib
from pathlib import Path

import pytest

from pytest_qlora.core.files import folder_digests
from pytest_qlora.subjects.quality.starters import starters
from tests.drafting.conftest import COMMIT, write, write_adapter
from tests.support.project import REPOSITORY

pytestmark = pytest.mark.usefixtures("hub")
NF4 = {"load_in_4bit": True, "bnb_4bit_quant_type": "nf4", "bnb_4bit_use_double_quant": True}


@pytest.fixture
def init(qlora):
    def run(*options, base="acme/chat-1b", **settings):
        return qlora("init", "gate", "--adapter", write_adapter(Path("out"), base, **settings), *options)

    return run


def rows(name, *answers):
    lines = [json.dumps({"prompt": f"question {at}", "completion": answer}) for at, answer in enumerate(answers)]
    return write(Path(name), "\n".join(lines))


def test_an_empty_folder_gets_the_example(qlora):
    assert qlora("init").code == 0
    written = folder_digests(Path())
    assert {"qlora.toml", "training/sft.py", "fixtures/train.jsonl", "contracts/test_task_gain.py"} <= written.keys()
    copies = written.keys() - {".gitignore", "qlora.toml"}
    assert all(Path(name).read_bytes() == (REPOSITORY / name).read_bytes() for name in copies)
    ours, shipped = (tomllib.loads((folder / "qlora.toml").read_text()) for folder in (Path(), REPOSITORY))
    assert shipped["gate"].pop("waive").keys() == {"judge", "human-review"}
    assert ours == shipped
    assert not any(name.startswith(("pytest_qlora", "tests")) or name.endswith(".pyc") for name in written)


@pytest.mark.parametrize("mine", ["qlora.toml", "contracts/test_merge.py", "training"])
def test_a_file_in_the_way_stops_everything(qlora, mine):
    write(Path(mine), "mine")
    before = sorted(Path().rglob("*"))
    ran = qlora("init")
    assert (ran.code, Path(mine).read_text(), sorted(Path().rglob("*"))) == (2, "mine", before)
    assert mine in ran.text


def test_a_dangling_link_is_not_written_through(qlora):
    Path("qlora.toml").symlink_to("elsewhere")
    assert qlora("init").code == 2
    assert os.listdir() == ["qlora.toml"]


def test_ones_own_conftest_is_kept(qlora):
    write(Path("conftest.py"), "mine")
    assert "Kept your own conftest.py" in qlora("init").text
    assert Path("conftest.py").read_text() == "mine"


def test_a_workflow_can_be_added_later(qlora):
    write(Path("qlora.toml"), "mine")
    assert qlora("init", "--workflow").code == 0
    assert folder_digests(Path()).keys() == {"qlora.toml", ".github/workflows/qlora.yml", "requirements.txt"}
    assert Path("requirements.txt").read_text().startswith("pytest-qlora")


def test_the_base_is_pinned_and_only_contracts_with_something_to_judge_are_written(init):
    recipe = init().recipe
    assert recipe["base"] == {"model": "acme/chat-1b", "revision": COMMIT}
    assert (recipe["adapter"], recipe["quantization"]) == ({"path": "../out"}, NF4)
    gate = recipe["gate"]
    assert {"task-gain", "regression", "clean-load", "adapter-files"} <= set(gate["require"])
    assert {"memory-ledger", "quantized-base", "judge", "human-review", "task-floor"}.isdisjoint(gate["require"])
    written = {file.stem.removeprefix("test_").replace("_", "-") for file in Path("gate/contracts").glob("*.py")}
    assert (written, list(gate)) == (set(gate["require"]), ["require"])


def test_a_floor_is_written_only_when_it_is_given(init, qlora):
    assert "No floor is set" in qlora("init", "bare", "--adapter", write_adapter(Path("out"))).text
    ran = init("--task", rows("task.jsonl", "a", "b"), "--at-least", 0.85, "--single-purpose")
    assert ("No floor" in ran.text, ran.recipe["gate"]["single_purpose"]) == (False, True)
    assert 'reaches(cohorts["task"], at_least=0.85)' in Path("gate/contracts/test_task_floor.py").read_text()


def test_a_contract_is_added_later_and_the_recipe_keeps_its_comments(init, qlora):
    init("--task", rows("task.jsonl", "a", "b"))
    with Path("gate/qlora.toml").open("a") as recipe:
        recipe.write("# mine\n")
    ran = qlora("add", "human-review", "--recipe", "gate/qlora.toml")
    assert ("human-review" in ran.recipe["gate"]["require"], ran.recipe["review"]) == (True, {})
    assert Path("gate/contracts/test_human_review.py").is_file()
    assert "# mine" in Path("gate/qlora.toml").read_text()


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["juge"], 'did you mean "judge"'),
        (["memory-ledger"], "[lora]"),
        (["task-floor"], "needs --at-least"),
        (["task-floor", "--at-least", 85], "above 0 and below 1"),
        (["judge", "--few-shot", 3], "no effect on judge"),
        (["baselines", "--against", "nowhere"], "nowhere"),
        (["merge"], "is there already"),
    ],
)
def test_a_contract_that_cannot_be_added_changes_nothing(init, qlora, arguments, cause):
    init("--task", rows("task.jsonl", "a", "b"))
    before = folder_digests(Path("gate"))
    ran = qlora("add", *arguments, "--recipe", "gate/qlora.toml")
    assert (ran.code, cause in ran.text, folder_digests(Path("gate"))) == (2, True, before), ran.text


def test_the_contracts_follow_the_recipes_cohorts(init):
    assert "[cohorts.task]" in init().text
    assert runpy.run_path("gate/contracts/test_task_gain.py")["pytestmark"].args == (True,)
    with Path("gate/qlora.toml").open("a") as recipe:
        recipe.write('[cohorts.task]\ndata = "t"\n[cohorts.legal]\ndata = "l"\n')
    assert runpy.run_path("gate/contracts/test_task_gain.py")["pytestmark"].args == (False,)
    protected = runpy.run_path("gate/contracts/test_regression.py")["test_protected_cohort_holds"]
    (cases,) = (mark.args[1] for mark in protected.pytestmark if mark.name == "parametrize")
    assert [case.values for case in cases] == [(name, 0.15) for name in (*(s.name for s in starters()), "legal")]


@pytest.mark.parametrize(
    ("answer", "scorer"),
    [
        ("billing", "exact"),
        ('{"a": 1}', "json_match"),
        ("#### 7", "number"),
        ("we will send you a new card", "rouge_l"),
    ],
)
def test_the_tasks_scorer_suits_its_answers(init, answer, scorer):
    ran = init("--task", rows("task.jsonl", answer, answer), "--train", rows("train.jsonl", "a"))
    task = ran.recipe["cohorts"]["task"]
    assert (task["data"], task["scorer"], ran.recipe["data"]) == ("../task.jsonl", scorer, {"train": "../train.jsonl"})
    assert "To do" not in ran.text
    assert "skipif" not in Path("gate/contracts/test_task_gain.py").read_text()


@pytest.mark.parametrize("flags", [(), ("--starter", "all")])
def test_every_starter_protects_with_its_own_scorer(init, flags):
    cohorts = init(*flags).recipe["cohorts"]
    assert cohorts == {starter.name: starter.table() for starter in starters()}
    assert all(Path("gate", table["data"]).is_file() for table in cohorts.values())


@pytest.mark.parametrize("twin", ["acme/chat-1b-bnb-4bit", "acme/chat-1b-unsloth-bnb-4bit", "acme/chat-1b-GPTQ-Int4"])
def test_a_twin_is_known_by_its_name(init, twin):
    ran = init(base=twin, revision="1" * 40)
    assert (ran.recipe["base"], ran.recipe["quantization"]) == ({"model": "acme/chat-1b", "revision": COMMIT}, NF4)
    assert "pre-quantized copy" in ran.text


def test_a_twins_config_names_its_original_and_quantization(init, hub):
    stored = {"load_in_4bit": True, "bnb_4bit_quant_type": "fp4"}
    hub("mirror/small", "2" * 40, _name_or_path="acme/chat-1b", quantization_config=stored)
    recipe = init(base="mirror/small").recipe
    assert recipe["base"] == {"model": "acme/chat-1b", "revision": COMMIT}
    assert recipe["quantization"] == stored | {"bnb_4bit_use_double_quant": False}


def test_a_recorded_commit_is_kept(init):
    cached = f"/home/ann/.cache/huggingface/hub/models--acme--chat-1b/snapshots/{'3' * 40}"
    assert init(base=cached).recipe["base"] == {"model": "acme/chat-1b", "revision": "3" * 40}


def test_a_base_out_of_reach_is_left_to_pin(init):
    ran = init(base="acme/private")
    assert ran.recipe["base"] == {"model": "acme/private"}
    assert "Set [base] revision" in ran.text


def test_a_local_base_is_found_from_where_the_trainer_ran(qlora):
    write(Path("run/models/llama/config.json"), "{}")
    ran = qlora("init", "gate", "--adapter", write_adapter(Path("run/out/v1"), "models/llama"))
    assert ran.recipe["base"] == {"model": "../run/models/llama"}


def test_options_replace_what_the_adapter_records(init):
    recipe = init("--base", "acme/chat-1b", "--quantization", "none", base="/root/models/chat").recipe
    assert (recipe["base"]["revision"], "quantization" in recipe) == (COMMIT, False)


def test_an_old_model_card_gives_the_quantization(init):
    write(Path("out/README.md"), "- load_in_8bit: True\n- load_in_4bit: False\n- bnb_4bit_quant_type: fp4\n")
    assert init().recipe["quantization"] == {"load_in_8bit": True}


@pytest.mark.parametrize(
    ("options", "settings", "cause"),
    [
        ([], {"base": "../llama-7b-hf"}, "--base"),
        ([], {"base": None}, "names no base"),
        ([], {"task_type": "SEQ_CLS", "modules_to_save": ["score"]}, "only causal language models"),
        (["--task", "absent.jsonl"], {}, "no such file: absent.jsonl"),
        (["--task", "blank.jsonl"], {}, "line 2: no answer"),
        (["--task", "blank.jsonl", "--scorer", "refusl"], {}, 'did you mean "refusal"'),
        (["--starter", "knowlege"], {}, 'did you mean "knowledge"'),
        (["--scorer", "exact"], {}, "no effect without --task"),
    ],
)
def test_bad_input_writes_nothing(init, options, settings, cause):
    rows("blank.jsonl", "a", "")
    ran = init(*options, **settings)
    assert (ran.code, Path("gate").exists()) == (2, False)
    assert cause in ran.text


def test_a_trainers_output_folder_points_to_its_checkpoint(qlora):
    write_adapter(Path("out/checkpoint-60"))
    assert "checkpoint-60 has one" in qlora("init", "--adapter", "out").text
