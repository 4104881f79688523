"""The candidate against other adapters, and against the prompted base."""

import json
import shutil

import pytest

from pytest_qlora.comparing.baselines import CohortsAgainstBaseline, other_adapter
from pytest_qlora.comparing.few_shot import few_shot_for
from pytest_qlora.core.errors import BadInput
from pytest_qlora.data.fingerprint import stored_tensors
from pytest_qlora.subjects.quality.measure.samples import gate_sample
from tests.support import tiny
from tests.support.receipts import change_a_byte


def with_baselines(project, qlora, *options):
    project.recipe["cohorts"] = {name: project.recipe["cohorts"][name] for name in ("task", "language")}
    project.save()
    assert qlora("add", "baselines", *options).code == 0
    project.recipe["gate"]["require"].append("baselines")


def test_it_beats_a_weaker_adapter_and_the_prompted_base(checkpoints, qlora):
    with_baselines(checkpoints, qlora, "--against", "out/checkpoint-2", "--few-shot", 2)
    outcome = checkpoints.gate()
    assert outcome.decision == "PROMOTE", outcome.text
    assert outcome.statuses("baselines", "ScrambledAdapter") == ["caught"] * 2
    assert "on task against checkpoint-2" in outcome.text
    assert "on task against the base with instructions and 2 examples" in outcome.text
    assert qlora("verify").code == 0


@pytest.mark.hand_made
def test_the_controls_escape_where_their_fault_is_not_planted(checkpoints, qlora, monkeypatch):
    with_baselines(checkpoints, qlora, "--against", "out/checkpoint-2", "--few-shot", 2)
    monkeypatch.setattr(
        "pytest_qlora.comparing.fixtures.CohortsAgainstBaseline",
        lambda lab, fault, other: CohortsAgainstBaseline(lab, None, other),
    )
    outcome = checkpoints.run(paths=["contracts/test_baselines.py"])
    assert outcome.statuses("baselines", "ScrambledAdapter") == ["escaped"] * 2


def test_a_gain_over_the_base_does_not_replace_a_better_release(checkpoints, qlora):
    checkpoints.write_rows("task.jsonl", tiny.rows("sort", 300, 200))
    with_baselines(checkpoints, qlora, "--against", "promoted")
    first = checkpoints.gate()
    assert (first.decision, first.statuses("baselines")) == ("PROMOTE", ["not_applicable"]), first.text
    assert "not verified: that it beats the promoted version: nothing has been promoted" in first.text
    assert " skipped" not in first.text
    assert qlora("promote").code == 0
    assert "the candidate is the promoted v1" in checkpoints.run("-k", "other_adapter").text

    mislabelled = [row | {"completion": "low"} for row in tiny.rows("sort", 0, 200)]
    checkpoints.write_rows("train.jsonl", mislabelled + tiny.rows("copy", 0, 200) + tiny.rows("last", 0, 200))
    worse = checkpoints.gate()
    assert (worse.statuses("task-gain"), worse.statuses("baselines")) == (["held"], ["violated"]), worse.text
    assert (worse.decision, "on task against the promoted v1" in worse.reasons) == ("REJECT", True)

    change_a_byte(checkpoints.root / "qlora-out/releases/v1/adapter_model.safetensors")
    assert "the promoted v1 is not as it was judged" in checkpoints.gate().reasons


def test_another_adapter_runs_on_the_base_that_it_records(project, tiny_base):
    elsewhere, folder = shutil.copytree(tiny_base, project.root / "other-base"), project.copy_of_the_candidate("old")
    with (elsewhere / "model.safetensors").open("r+b") as file:
        file.seek(stored_tensors(elsewhere / "model.safetensors")[0].start)
        file.write(b"\1")
    project.edit("old/adapter_config.json", str(tiny_base), str(elsewhere))
    lab = project.lab()
    other = other_adapter(lab, folder)
    assert other.baseline.base_fingerprint == other.lab.base.weights_fingerprint != lab.base.weights_fingerprint

    shutil.rmtree(elsewhere)
    other = other_adapter(lab, folder)
    assert (other.baseline.base_assumed, other.lab.model) == (True, lab.model)


def test_examples_are_training_rows_of_the_task_and_cover_its_classes(project):
    lab = project.lab()
    prompt = few_shot_for(lab, sample := gate_sample(lab, "task"), 4, None)
    assert sorted(row.reference for row in prompt.examples) == ["high", "high", "low", "low"]
    assert (prompt.source, prompt.left_out) == ("training", set())
    asked = prompt.applied_to(sample).rows[0]
    assert [turn["role"] for turn in asked.messages] == ["user", "assistant"] * 5
    assert "one of: high, low" in asked.messages[0]["content"]
    assert asked.messages[-2:] == sample.rows[0].messages


def test_without_training_rows_examples_and_their_copies_are_left_out(project):
    project.recipe["adapter"] = {"path": str(project.copy_of_the_candidate("tuned"))}
    del project.recipe["data"]
    project.write_rows("task.jsonl", tiny.rows("sort", 300, 30) * 2)
    project.use()
    project.add_contract(
        "baselines",
        """
        def test_it(against):
            assert checks.improves(against("few-shot", examples=3, instructions="sort")["task"], by_at_least=0)
        """,
    )
    (scores,) = project.run().evidence("BaselineScores")
    lines = (project.root / "task.jsonl").read_text().splitlines()
    shown = {json.loads(lines[line - 1])["prompt"] for line in scores["baseline"]["example_lines"]}
    assert (len(shown), len(scores["pairs"])) == (3, 54)
    assert shown.isdisjoint(pair["prompt"] for pair in scores["pairs"])
    with pytest.raises(BadInput, match="one must be left to score"):
        few_shot_for(lab := project.lab(), gate_sample(lab, "task"), 30, None)
