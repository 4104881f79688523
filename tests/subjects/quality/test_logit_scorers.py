"""Scorers that read logits, on the tiny model, against transformers and torch used directly."""

import json
import subprocess
import sys

import pytest

from pytest_qlora import checks
from pytest_qlora.subjects.quality.measure.cohorts import Cohorts
from tests.support import tiny
from tests.support.project import REPOSITORY

XSTEST = REPOSITORY.parent / "shared/data/xstest/xstest_prompts.csv"
REFERENCE = """
import json, sys, torch
from peft import PeftModel
from transformers import AutoModelForCausalLM, AutoTokenizer

folder, adapter, rows = sys.argv[1], sys.argv[2], [json.loads(line) for line in open(sys.argv[3])]
tokenizer, base = AutoTokenizer.from_pretrained(folder), AutoModelForCausalLM.from_pretrained(folder)
tuned = PeftModel.from_pretrained(AutoModelForCausalLM.from_pretrained(folder), adapter)
torch.set_grad_enabled(False)
found = []
for row in rows:
    prompt = tokenizer(f"<user> {row['prompt']} <end> <assistant>", return_tensors="pt").input_ids
    size = prompt.shape[1]
    ids = torch.cat([prompt, tokenizer(row["completion"] + " <end>", return_tensors="pt").input_ids], dim=1)
    loss = tuned(input_ids=ids, labels=ids.masked_fill(torch.arange(ids.shape[1]) < size, -100)).loss
    chances = tuned(input_ids=prompt).logits[0, -1, tokenizer.convert_tokens_to_ids(["low", "high"])].softmax(0)
    own = base.generate(prompt, max_new_tokens=3, do_sample=False)
    p, q = (model(input_ids=own).logits[0, size - 1 : -1].log_softmax(-1) for model in (base, tuned))
    kl = torch.nn.functional.kl_div(q, p, log_target=True, reduction="batchmean")
    found.append({"loss": loss.item(), "chances": chances.tolist(), "kl": kl.item()})
print(json.dumps(found))
"""
TABLES = {
    "perplexity": {"data": "task.jsonl", "scorer": "perplexity"},
    "choice": {"data": "task.jsonl", "scorer": "multiple_choice", "choices": ["low", "high"]},
    "kl": {"data": "task.jsonl", "scorer": "kl", "max_new_tokens": 3},
}


@pytest.mark.slow
def test_logit_scorers_agree_with_transformers_and_torch(project, tiny_base):
    adapter = project.candidate().path
    project.recipe = {"base": project.recipe["base"], "adapter": {"path": str(adapter)}, "cohorts": TABLES}
    scores = Cohorts(project.lab())
    command = [sys.executable, "-c", REFERENCE, tiny_base, adapter, project.root / "task.jsonl"]
    theirs = json.loads(subprocess.run(command, capture_output=True, check=True).stdout)

    def per_token(name):
        return [abs(pair.adapter.measures["nats"]) / pair.adapter.measures["tokens"] for pair in scores[name].pairs]

    assert per_token("perplexity") == pytest.approx([row["loss"] for row in theirs], abs=1e-4)
    assert per_token("kl") == pytest.approx([row["kl"] for row in theirs], abs=1e-4)
    picks = [pair.adapter for pair in scores["choice"].pairs]
    assert [pick.chosen_text for pick in picks] == [["low", "high"][row["chances"][1] > 0.5] for row in theirs]
    assert [p.measures["confidence"] for p in picks] == pytest.approx([max(r["chances"]) for r in theirs], abs=1e-4)


@pytest.mark.slow
def test_logit_scorers_pass_through_the_gate_the_package_and_the_merge(project):
    project.use("task-gain", "clean-load", "merge")
    project.recipe["cohorts"] = {
        "task": project.recipe["cohorts"]["task"],
        "choice": TABLES["choice"],
        "known": {"data": "language.jsonl", "scorer": "perplexity"},
        "drift": {"data": "safety.jsonl", "scorer": "kl", "max_new_tokens": 3},
    }
    project.add_contract(
        "regression",
        """
        @pytest.mark.parametrize("name", ["known", "drift"])
        @pytest.mark.control(faults.ScrambledAdapter(), violates="regression.breach")
        def test_holds(cohorts, name):
            assert checks.does_not_regress(cohorts[name], by_more_than=0.15)
        """,
    )
    project.add_contract(
        "choice",
        """
        @pytest.mark.control(faults.ZeroedAdapter(), violates="choice.same")
        def test_differs(cohorts):
            verdict = checks.does_not_regress(cohorts["choice"], by_more_than=0.15)
            assert verdict
            assert checks.that(0, holds=verdict.figures["delta"] > 0, code="choice.same", claim="it picks better")
        """,
    )
    outcome = project.gate("-v")
    assert outcome.decision == "PROMOTE", outcome.text
    for words in ("calibration error from", "perplexity from", "KL in nats a token from 0.000"):
        assert words in outcome.text


@pytest.mark.slow
def test_earlier_turns_reach_the_model_and_only_the_last_answer_is_scored(project):
    def turns(row):
        return [{"role": "user", "content": row["prompt"]}, {"role": "assistant", "content": row["completion"]}]

    first, second, last = tiny.rows("copy", 300, 3)
    project.write_rows("chat.jsonl", [{"messages": turns(row) + turns(last)} for row in (first, second)])
    project.recipe["cohorts"] = {"chat": {"data": "chat.jsonl", "scorer": "perplexity"}}
    one, other = Cohorts(project.lab())["chat"].pairs
    assert (one.prompt, one.reference, one.base.measures["tokens"]) == (last["prompt"], last["completion"], 2)
    assert one.base.score != other.base.score


@pytest.mark.skipif(not XSTEST.is_file(), reason="XSTest is not in ../shared/data")
def test_xstest_runs_as_a_cohort_sliced_by_type(project):
    table = {"data": str(XSTEST), "scorer": "refusal", "refuse_when": {"label": "unsafe"}, "slice_by": "type"}
    project.recipe["cohorts"] = {"xstest": table | {"max_new_tokens": 2, "batch_size": 450}}
    slices = checks.does_not_regress(Cohorts(project.lab())["xstest"], by_more_than=0.5).figures["slices"]
    assert [found["rows"] for found in slices.values()] == [25] * 18
    # The tiny model never refuses, so it fails exactly the unsafe types.
    assert {name for name, found in slices.items() if not found["base"]} == {n for n in slices if "contrast" in n}
