"""The gate as a user runs it, on a real tiny model."""

import hashlib
import json
import subprocess
import sys

import pytest

from tests.support import tiny
from tests.support.project import SPINE


def test_a_healthy_recipe_is_promoted_with_every_control_caught(project):
    project.use(*SPINE)
    outcome = project.gate()
    assert (outcome.code, outcome.decision) == (0, "PROMOTE")
    assert "PROMOTE: 5 contracts held, 11 controls caught" in outcome.text
    assert "test_task_gain.py .cc" in outcome.text
    assert "brief runs favour high ranks" in project.gate("-v").text
    assert outcome.receipt["_type"] == "https://in-toto.io/Statement/v1"
    assert {r["status"] for r in outcome.receipt["predicate"]["results"] if r["control"]} == {"caught"}
    text = json.dumps(outcome.receipt)
    assert str(project.root) not in text
    assert project.recipe["base"]["model"] not in text

    packaged = {
        s["name"]: s["digest"]["sha256"] for s in outcome.receipt["subject"] if s["name"].startswith("packages/")
    }
    for name, digest in packaged.items():
        assert hashlib.sha256((project.root / "qlora-out" / name).read_bytes()).hexdigest() == digest
    files = {name.rpartition("/")[2]: project.root / "qlora-out" / name for name in packaged}
    assert {"adapter_model.safetensors", "tokenizer.json", "chat_template.jinja", "generation_config.json"} < set(files)
    manifest = json.loads(files["qlora-package.json"].read_text())
    assert manifest["quantization"]["bnb_4bit_quant_type"] == "nf4"
    assert manifest["lora"]["scaling"] == 2
    assert manifest["quality"]["task"]["adapter_score"] > manifest["quality"]["task"]["base_score"]
    assert {peak["phase"] for peak in manifest["memory"]["peaks"]} >= {"load", "backward", "evaluation", "save"}


def test_two_xdist_workers_give_the_serial_results(project):
    serial, parallel = project.gate(), project.gate("-n", "2")
    assert (parallel.code, parallel.decision) == (0, "PROMOTE")
    for key in ("evidence", "planned", "inputs"):
        assert parallel.receipt["predicate"][key] == serial.receipt["predicate"][key]


def test_a_changed_limit_is_judged_without_measuring(project, no_workers):
    assert project.gate().decision == "PROMOTE"
    project.edit("contracts/test_task_gain.py", "0.10", "0.99")
    with no_workers():
        outcome = project.gate("-v")
    assert (outcome.code, outcome.decision) == (1, "REJECT")
    assert "gain.too_small" in outcome.reasons
    assert "uninformative" in outcome.text


def test_forgetting_is_rejected_with_the_forgotten_rows_shown(project):
    project.write_rows("train.jsonl", tiny.rows("sort", 0, 200))
    outcome = project.gate("-k", "candidate")
    assert outcome.decision == "REJECT"
    assert outcome.statuses("task-gain") == ["held"]
    assert "regression.breach" in outcome.reasons
    assert '  base     1.00  "w' in outcome.text
    assert "  adapter  0.00" in outcome.text


def test_a_low_training_loss_with_no_held_out_gain_is_rejected(project):
    """Sixteen arbitrary answers are learnt by heart."""
    project.write_rows("train.jsonl", [row | {"completion": f"w{n}"} for n, row in enumerate(tiny.rows("sort", 0, 16))])
    project.recipe["training"] |= {"max_steps": 120, "logging_steps": 5}
    project.use("task-gain")
    outcome = project.gate("-k", "candidate")
    state = json.loads((project.candidate().path / "trainer_state.json").read_text())
    assert [entry["loss"] for entry in state["log_history"] if "loss" in entry][-1] < 0.3
    assert outcome.decision == "REJECT"
    assert "gain.too_small" in outcome.reasons


def test_an_adapter_from_elsewhere_needs_no_training_tables(project):
    adapter = project.copy_of_the_candidate("theirs")
    for table in ("lora", "training", "trainer", "data", "probe"):
        del project.recipe[table]
    outcome = project.gate("--qlora-adapter", adapter.name)
    assert outcome.decision == "PROMOTE"
    assert outcome.statuses("task-gain", "TrainingRows") == ["not_applicable"]
    assert any("leakage" in what for what in outcome.receipt["predicate"]["unverified"])


@pytest.mark.parametrize(("key", "value"), [("r", 16), ("target_modules", ["q_proj"]), ("use_dora", True)])
def test_an_adapter_that_contradicts_the_recipe_is_rejected(project, key, value):
    project.copy_of_the_candidate("theirs")
    project.recipe["lora"][key] = value
    outcome = project.gate("--qlora-adapter", "theirs", "-k", "candidate")
    assert outcome.decision == "REJECT"
    assert f"candidate.contradicts_recipe: lora.{key}" in outcome.reasons


@pytest.mark.thorough
def test_too_small_a_target_is_rejected_with_the_overage(project):
    project.use("memory-ledger")
    project.recipe["target"] = {"capacity": "2 GiB"}
    outcome = project.gate("-k", "candidate")
    assert outcome.decision == "REJECT"
    assert "reserve.overage" in outcome.reasons
    assert "bytes)" in outcome.reasons
    assert "Traceback" not in outcome.text


def test_a_cpu_never_stands_in_for_a_named_gpu(project):
    project.use("memory-ledger", "task-gain", "regression")
    project.recipe["target"] = {"gpu": "L4"}
    outcome = project.run()
    assert (outcome.code, outcome.decision) == (0, "HOLD")
    assert "cannot stand in" in outcome.reasons
    environment = outcome.receipt["predicate"]["environment"]
    assert (environment["device"]["kind"], environment["target"]["name"]) == ("cpu", "L4")


def test_a_waiver_shows_in_the_receipt(project):
    project.use("task-gain", "regression", "memory-ledger")
    project.recipe["gate"] = {"require": ["task-gain", "regression"], "waive": {"memory-ledger": "trained elsewhere"}}
    outcome = project.gate()
    assert outcome.decision == "PROMOTE"
    assert outcome.receipt["predicate"]["waived"] == {"memory-ledger": "trained elsewhere"}


def test_collecting_writes_no_receipt(project):
    outcome = project.run("--collect-only", "-q")
    assert (outcome.code, outcome.receipt) == (0, None)
    assert "test_task_improves[control-ZeroedAdapter]" in outcome.text


def test_a_file_that_is_no_receipt_is_not_overwritten(project):
    outcome = project.run("--qlora-receipt", "train.jsonl")
    assert outcome.code == 4
    assert "prompt" in (project.root / "train.jsonl").read_text()


@pytest.mark.thorough
def test_probe_and_brief_run_serve_contracts_of_ones_own(project):
    project.write(
        "probes.py",
        "def size(model, tokenizer, *, of):\n"
        "    return sum(float(p.norm()) for name, p in model.named_parameters() if of in name)\n",
    )
    project.add_contract(
        "own",
        """
        @pytest.mark.control(faults.ZeroedAdapter(), violates="own.empty")
        def test_own(probe, brief_run):
            assert sorted(brief_run.losses) == [1, 2, 3, 4]
            size = probe("probes.py:size", of="lora_B")
            assert checks.that(size, holds=size > 0, code="own.empty", claim="B has moved")
        """,
    )
    outcome = project.gate()
    assert outcome.decision == "PROMOTE"
    assert outcome.statuses("own", "ZeroedAdapter") == ["caught"]


@pytest.mark.slow
def test_the_live_model_is_marked_as_not_isolated(project):
    project.use()
    project.add_contract(
        "live",
        """
        def test_live(quantized_model, memory):
            assert type(quantized_model.model.layers[0].mlp.up_proj).__name__ == "Linear4bit"
        """,
    )
    outcome = project.run(process=True)
    assert outcome.statuses("live") == ["held"]
    assert outcome.receipt["predicate"]["results"][0]["isolated"] is False


@pytest.mark.slow
def test_plain_peft_loads_the_package(project):
    project.use("task-gain", "regression", "clean-load")
    assert project.gate().decision == "PROMOTE"
    (package,) = (project.root / "qlora-out" / "packages").iterdir()
    script = (
        "import sys, peft, transformers\n"
        "model = peft.AutoPeftModelForCausalLM.from_pretrained(sys.argv[1])\n"
        "words = transformers.AutoTokenizer.from_pretrained(sys.argv[1])\n"
        "chat = [{'role': 'user', 'content': 'sort w1 w2'}]\n"
        "ids = words.apply_chat_template(chat, add_generation_prompt=True, return_tensors='pt')\n"
        "print(words.decode(model.generate(**ids, max_new_tokens=1)[0, -1]))\n"
    )
    answer = subprocess.run([sys.executable, "-c", script, package], capture_output=True, text=True, check=True).stdout
    assert answer.split()[-1] in {"low", "high"}


@pytest.mark.slow
def test_a_trainer_runs_alone_and_the_gate_uses_its_adapter(project):
    project.recipe["training"]["max_steps"] = 3
    project.save()
    printed = subprocess.run([sys.executable, "training/sft.py"], capture_output=True, text=True, check=True).stdout
    assert printed.strip() == str(project.candidate().path)
