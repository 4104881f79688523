"""Tasks of lm-evaluation-harness as cohorts."""

import json
import subprocess
import sys
from pathlib import Path

import pytest

from pytest_qlora.core.errors import BadInput
from pytest_qlora.subjects.quality.measure.cohorts import Cohorts
from tests.support import tiny

pytestmark = pytest.mark.thorough

COMMON = {"dataset_path": "json", "test_split": "test", "doc_to_text": "<user> {{prompt}} <end> <assistant>"}
KINDS = {
    "sorts": {
        "output_type": "generate_until",
        "doc_to_target": "completion",
        "generation_kwargs": {"until": ["<end>"], "max_gen_toks": 3},
        "metric_list": [{"metric": "exact_match", "aggregation": "mean", "higher_is_better": True}],
    },
    "copies": {
        "output_type": "multiple_choice",
        "doc_to_choice": "choices",
        "doc_to_target": "right",
        "metric_list": [
            {"metric": name, "aggregation": "mean", "higher_is_better": True} for name in ("acc", "acc_norm")
        ],
    },
}


@pytest.fixture
def benchmarked(project):
    """The task is a generated benchmark, and a multiple-choice one is protected."""
    Path("tasks").mkdir()
    project.write_rows("sorts.jsonl", tiny.rows("sort", 300, 64))
    choices = {"choices": tiny.WORDS}
    project.write_rows(
        "copies.jsonl", [row | choices | {"right": int(row["completion"][1:])} for row in tiny.rows("copy", 300, 64)]
    )
    for name, kind in KINDS.items():
        documents = {"task": name, "dataset_kwargs": {"data_files": {"test": f"{name}.jsonl"}}}
        project.write(f"tasks/{name}.yaml", json.dumps(COMMON | kind | documents))
    project.recipe["cohorts"] = {
        "task": {"lm_eval": "tasks/sorts.yaml"},
        "copies": {"lm_eval": "copies", "include_path": "tasks"},
    }
    return project


def test_benchmarks_gate_with_our_intervals_and_controls(benchmarked, qlora):
    outcome = benchmarked.gate()
    assert outcome.decision == "PROMOTE", outcome.text
    assert (
        outcome.statuses("regression", "ScrambledAdapter")
        == outcome.statuses("task-gain", "ZeroedAdapter")
        == ["caught"]
    )
    assert "tasks/sorts.yaml" in outcome.receipt["predicate"]["inputs"]
    assert qlora("verify").code == 0

    benchmarked.write_rows("sorts.jsonl", [row | {"completion": "w0"} for row in tiny.rows("sort", 300, 64)])
    assert benchmarked.gate("-k", "task_improves and candidate").decision == "REJECT"


def test_each_row_scores_as_in_lm_evals_own_run(benchmarked, tiny_base):
    benchmarked.recipe["training"]["max_steps"] = 12
    adapter = benchmarked.copy_of_the_candidate("tuned")
    benchmarked.recipe = {name: benchmarked.recipe[name] for name in ("base", "cohorts")} | {
        "adapter": {"path": "tuned"}
    }
    command = [sys.executable, "-m", "lm_eval", "--model_args", f"pretrained={tiny_base},peft={adapter},dtype=float32"]
    command += [
        "--tasks",
        "tasks/sorts.yaml,tasks/copies.yaml",
        "--device",
        "cpu",
        "--log_samples",
        "--output_path",
        "own",
    ]
    subprocess.run(command, check=True, capture_output=True)
    cohorts, seen = Cohorts(benchmarked.lab()), set()
    for name, task, metric in (("task", "sorts", "exact_match"), ("copies", "copies", "acc")):
        samples = map(json.loads, next(Path("own").rglob(f"samples_{task}*")).read_text().splitlines())
        theirs = [sample[metric] for sample in sorted(samples, key=lambda sample: sample["doc_id"])]
        assert [pair.adapter.score for pair in cohorts[name].pairs] == theirs
        seen |= set(theirs)
    assert seen == {0, 1}


@pytest.mark.parametrize(
    ("table", "cause"),
    [
        ({"lm_eval": "tasks"}, "contains the tasks"),
        ({"lm_eval": "tasks/copies.yaml", "metric": "f1"}, "use one of acc,none; acc_norm,none"),
        ({"lm_eval": "gsm8k", "scorer": "exact"}, "scorer can have no effect with lm_eval"),
        ({"data": "task.jsonl", "limit": 5}, "limit can have no effect without lm_eval"),
    ],
)
def test_a_benchmark_that_cannot_run_is_refused_with_the_cause(benchmarked, table, cause):
    benchmarked.recipe["cohorts"] = {"task": table}
    with pytest.raises(BadInput, match=cause):
        Cohorts(benchmarked.lab())["task"]


def test_a_shipped_task_reads_documents_from_a_file(project):
    project.write_rows("sums.jsonl", [{"question": f"What is {n} + 1?", "answer": f"#### {n + 1}"} for n in range(4)])
    table = {"lm_eval": "gsm8k", "data": "sums.jsonl", "num_fewshot": 1, "gen_kwargs": {"max_gen_toks": 2}}
    project.recipe["cohorts"] = {"task": table}
    scores = Cohorts(project.lab())["task"]
    assert scores.scorer == "lm-eval:exact_match,strict-match"
    assert (scores.pairs[3].prompt, scores.pairs[3].reference) == ("Question: What is 3 + 1?\nAnswer:", "#### 4")
