"""`qlora compare`, and the same from Python."""

import csv
import shutil
from pathlib import Path

import pandas as pd
import pytest

import pytest_qlora
from pytest_qlora.comparing.checkpoints import checkpoints_in, distinct_names
from pytest_qlora.core.errors import BadInput
from tests.support import tiny
from tests.support.projects import routed
from tests.support.receipts import evidence, load, save


@pytest.fixture
def no_project(checkpoints):
    Path("qlora.toml").unlink()
    shutil.rmtree("contracts")
    return checkpoints


def test_a_trainers_folder_is_ranked(no_project, qlora):
    ran = qlora("compare", "out", "--task", "task.jsonl", "--few-shot", 2, "--json", "--csv", "rows.csv")
    scores = {entry["name"]: entry["score"] for entry in ran.json["entries"]}
    assert (ran.code, ran.json["best"], ran.json["too_close"]) == (0, "checkpoint-60", [])
    assert list(scores) == ["base", "few-shot", "checkpoint-2", "checkpoint-60"]
    rows = pd.read_csv("rows.csv")
    assert rows.groupby("entry").size().to_dict() == dict.fromkeys(scores, 62)
    assert (rows.answer == rows.reference).groupby(rows.entry).mean().to_dict() == pytest.approx(scores)

    text = qlora("compare", "out", "--task", "task.jsonl", "--few-shot", 2, "--html", "page.html").text
    assert "2 rows left out of every score" in text
    assert "should not also gate" in text
    assert Path("page.html").read_text().count("<circle") == 2


def test_rows_that_are_too_few_still_name_a_best(no_project, qlora):
    no_project.write_rows("few.jsonl", tiny.rows("sort", 300, 3))
    ran = qlora("compare", "out/checkpoint-60", "--against", "out/checkpoint-2", "--task", "few.jsonl")
    assert (ran.code, "best: checkpoint-60" in ran.text, "too few to tell" in ran.text) == (0, True, True), ran.text


def test_the_base_is_loaded_once_and_answers_are_those_of_plain_peft(
    no_project, tiny_base, monkeypatch, tmp_path, started
):
    monkeypatch.setenv("QLORA_CACHE_DIR", str(tmp_path / "empty"))
    found = pytest_qlora.compare("out", task=Path("task.jsonl"), few_shot=1, train="train.jsonl", quantization="none")
    assert len(started) == 1

    from peft import PeftModel
    from transformers import AutoModelForCausalLM

    words, rows = tiny.tokenizer(), pd.DataFrame(found.rows)
    for name in ("checkpoint-2", "checkpoint-60"):
        model, ours = (
            PeftModel.from_pretrained(AutoModelForCausalLM.from_pretrained(tiny_base), f"out/{name}"),
            rows[rows.entry == name],
        )
        asked = words([f"<user> {prompt} <end> <assistant>" for prompt in ours.prompt], return_tensors="pt").input_ids
        said = model.generate(input_ids=asked, max_new_tokens=64, do_sample=False)[:, asked.shape[1] :]
        assert words.batch_decode(said, skip_special_tokens=True) == list(ours.answer)
    assert "<td>best</td>" in found._repr_html_()


def test_checkpoints_go_by_step_and_one_being_written_is_left_out(no_project):
    shutil.copytree("out/checkpoint-2", "out/checkpoint-100")
    Path("out/checkpoint-100/adapter_model.safetensors").write_bytes(b"")
    shutil.copytree("out/checkpoint-2", "out/checkpoint-9")
    found = checkpoints_in(Path("out"), notes := [])
    assert [checkpoint.step for checkpoint in found] == [2, 9, 60]
    assert ["checkpoint-100 is left out" in note for note in notes] == [True]


def test_folders_of_one_name_are_told_apart():
    folders = [Path("/runs", name) for name in ("a/final", "b/final", "c/base", "d/other")]
    assert distinct_names(folders, ["base"]) == ["a/final", "b/final", "c/base", "other"]


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["nowhere"], "nowhere"),
        (["out", "--csv", "task.jsonl"], "the rows are read from"),
        (["out", "--against", "promoted"], "nothing has been promoted"),
        (["out", "--few-shot", 64], "one must be left to score"),
        (["out", "--instructions", "Be brief."], "for the few-shot baseline"),
        (["out", "--train", "task.jsonl"], "no row of task.jsonl is left"),
    ],
)
def test_bad_input_is_refused_with_its_cause(no_project, qlora, arguments, cause):
    ran = qlora("compare", *arguments, "--task", "task.jsonl")
    assert (ran.code, cause in ran.text) == (2, True), ran.text


def test_a_receipt_gives_its_rows_to_pandas_and_as_csv(router, qlora):
    router.write_rows(
        "task.jsonl", [*routed(300, 99), {"prompt": "=sort w1 w2", "completion": '{"intent": 1, "team": 2}'}]
    )
    outcome = router.gate("-k", "candidate")
    receipt = pytest_qlora.load_receipt("qlora-out/receipt.json")
    frame = pd.DataFrame(receipt)
    assert receipt.decision == outcome.decision
    assert frame.groupby("cohort").score.mean().to_dict() == pytest.approx(
        {c["name"]: c["adapter"] for c in receipt.cohorts}
    )
    assert frame.set_index("prompt").wrong_fields["=sort w1 w2"] == "intent, team"
    assert "<table" in receipt._repr_html_()

    written = Path("qlora-out/rows.csv").read_text()
    assert written == qlora("report", "--rows").text
    rows = list(csv.DictReader(written.splitlines(keepends=True)))
    assert (len(rows), "'=sort w1 w2" in [row["prompt"] for row in rows]) == (len(frame), True)

    statement = load()
    evidence(statement, "task-gain")["pairs"][0]["adapter"]["score"] = 0.5
    with pytest.raises(BadInput, match="does not verify"):
        pytest_qlora.load_receipt(save(statement, reseal=False))


def test_private_rows_stay_out_of_the_classes_too(router):
    router.recipe["receipt"] = {"examples": False}
    router.write_rows(
        "task.jsonl",
        [
            {
                "prompt": row["prompt"],
                "completion": row["completion"].replace("low", "Jane Doe").replace("team", "Jane Doe's team"),
            }
            for row in routed(300, 100)
        ],
    )
    router.gate("-k", "candidate")
    assert [
        name for name in ("receipt.json", "report.html", "rows.csv") if "Jane" in Path("qlora-out", name).read_text()
    ] == []
    assert len(pytest_qlora.load_receipt()) == 164
