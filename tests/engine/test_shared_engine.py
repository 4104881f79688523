"""Adapters that share one loaded base give the same answers as they do when each is loaded separately."""

import fcntl
import os
import signal
import threading

import psutil
import pytest

from pytest_qlora.core.errors import MeasurementFailed
from pytest_qlora.core.integrity import Pinned
from pytest_qlora.engine.evidence import CompleteJob
from pytest_qlora.lab.cache import locked
from pytest_qlora.lab.jobs import ModelSpec
from tests.support import tiny
from tests.support.shapes import save_random_model

NF4 = {"load_in_4bit": True, "bnb_4bit_quant_type": "nf4", "bnb_4bit_compute_dtype": "float32"}
PROMPTS, ANSWERS = [[5, 6, 7, 8], [5, 9, 10]], [[11, 12], [13]]


def adapter_on(spec, folder, **lora):
    import torch
    from peft import LoraConfig, get_peft_model

    from pytest_qlora.lab.worker.load import load_base

    model = get_peft_model(load_base(spec), LoraConfig(task_type="CAUSAL_LM", target_modules="all-linear", **lora))
    with torch.no_grad():
        for parameter in (parameter for parameter in model.parameters() if parameter.requires_grad):
            parameter.add_(torch.randn_like(parameter) / 10)
    model.save_pretrained(folder)
    return Pinned(path=folder, digest=folder.name)


@pytest.mark.parametrize(
    ("quantization", "lora", "shares"),
    [
        (NF4, {}, True),
        (None, {}, True),
        (NF4, {"modules_to_save": ["norm"]}, False),
        (NF4, {"use_dora": True}, False),
        (None, {"bias": "all"}, False),
        (None, {"init_lora_weights": "pissa"}, False),
        (None, {"layer_replication": [[0, 2], [1, 2]]}, False),
    ],
    ids=str,
)
@pytest.mark.thorough
def test_switching_adapters_leaves_nothing_of_the_previous_one(tmp_path, quantization, lora, shares):
    import torch

    from pytest_qlora.engine.worker.engine import Engine
    from pytest_qlora.engine.worker.shared import engine_for

    base = Pinned(path=save_random_model("llama", tmp_path / "base", mlp_bias=True), digest=str(tmp_path))
    device = "cuda" if torch.cuda.is_available() else "cpu"
    spec = ModelSpec(folder=base, device=device, dtype="float32", quantization=quantization)
    first, second = adapter_on(spec, tmp_path / "first", **lora), adapter_on(spec, tmp_path / "second", r=2)
    engines, found = [], set()
    for adapter in (None, first, None, second, first, second):
        engines.append(engine_for(spec, adapter))
        alone = Engine(spec, adapter and adapter.path, fast=True).log_likelihoods(PROMPTS, ANSWERS)
        assert engines[-1].log_likelihoods(PROMPTS, ANSWERS) == alone
        found.add(tuple(alone))
    assert len(found) == 3
    assert len(set(engines)) == (1 if shares else 3)


def test_gain_regression_and_their_controls_share_one_worker(project, started):
    project.candidate()
    outcome = project.gate("--qlora-fresh")
    assert outcome.decision == "PROMOTE"
    assert len(started) == 1
    assert not psutil.pid_exists(started[0]._pid)


@pytest.fixture
def lab(project):
    lab = project.lab()
    lab.workers.device_lock  # noqa: B018  This measures the machine, which would later stop a kept worker.
    lab.workers.keeps_engine = True
    return lab


def scoring(lab, number, **changes):
    rows = lab.pin([row.model_copy(update={"line": os.getpid()}) for row in lab.training_rows[number : number + 1]])
    job = CompleteJob(model=lab.model, adapter=None, rows=rows, max_new_tokens=2, batch_size=1)
    return job.model_copy(update=changes)


def test_a_kept_worker_holds_the_device_until_other_work_needs_it(lab, started):
    lab.workers.measure(scoring(lab, 0))
    with open(lab.workers.device_lock) as lock, pytest.raises(BlockingIOError):
        fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
    assert psutil.pid_exists(started[0]._pid)
    with lab.workers.device():
        assert not psutil.pid_exists(started[0]._pid)


def test_a_kept_worker_releases_the_device_before_waiting_for_another_process(lab, started):
    lab.workers.measure(scoring(lab, 5))
    job, holding = scoring(lab, 6), threading.Event()

    def another_process():
        with locked(lab.workers.cache / "locks" / lab.workers.key(job)):
            holding.set()
            with locked(lab.workers.device_lock):
                pass

    threading.Thread(target=another_process, daemon=True).start()
    holding.wait()
    assert lab.workers.measure(job).generations
    assert len(started) == 2


def test_a_kept_worker_that_died_or_failed_is_replaced(lab, started, tmp_path):
    lab.workers.measure(scoring(lab, 1))
    os.kill(started[0]._pid, signal.SIGKILL)
    psutil.wait_procs([process for process in psutil.process_iter() if process.pid == started[0]._pid])
    assert lab.workers.measure(scoring(lab, 2)).generations
    with pytest.raises(MeasurementFailed, match="No such file"):
        lab.workers.measure(scoring(lab, 3, adapter=Pinned(path=tmp_path / "none", digest="none")))
    assert lab.workers.measure(scoring(lab, 4)).generations
    assert len(started) == 3


def test_a_merge_and_its_controls_share_one_worker(project, started):
    project.use("merge")
    project.candidate()
    outcome = project.run("--qlora-fresh")
    assert outcome.statuses("merge") == ["held"]
    assert outcome.statuses("merge", "LostTune") == outcome.statuses("merge", "AppliedTwice") == ["caught"]
    assert len(started) == 1


def test_a_control_is_decided_on_a_few_rows_and_else_gets_them_all(project):
    def rows_of_the_controls(outcome):
        results = [result for result in outcome.receipt["predicate"]["results"] if result["control"]]
        return {(result["status"], result["judgements"][0]["figures"]["rows"]) for result in results}

    project.use("regression")
    project.recipe["cohorts"] = {name: project.recipe["cohorts"][name] for name in ("task", "format")}
    # Its references would be taken for classes, and a cohort of classes always gets all its rows.
    project.write_rows("format.jsonl", [{"prompt": row["prompt"]} for row in tiny.rows("copy", 400, 64)])
    outcome = project.run()
    assert rows_of_the_controls(outcome) == {("caught", 24)}
    assert sorted(len(cohort["pairs"]) for cohort in outcome.evidence("CohortScores")) == [24, 64]
    project.edit("contracts/test_regression.py", "LIMIT = 0.15", "LIMIT = 1.0")
    assert rows_of_the_controls(project.run()) == {("escaped", 64)}


@pytest.mark.parametrize("into", ["dequantized", "original"])
@pytest.mark.parametrize("architecture", ["qwen2", "gpt2", "qwen3_moe"])
def test_merging_a_layer_at_a_time_gives_pefts_own_merge(tmp_path, monkeypatch, architecture, into):
    import torch
    from safetensors.torch import load_file

    from pytest_qlora.engine.worker.shared import engine_for
    from pytest_qlora.subjects.merge.evidence import MergeJob
    from pytest_qlora.subjects.merge.worker.merge import merge

    base = Pinned(path=save_random_model(architecture, tmp_path / "base"), digest=str(tmp_path))
    device = "cuda" if torch.cuda.is_available() else "cpu"
    spec = ModelSpec(folder=base, device=device, dtype="float32", quantization=NF4)
    adapter = adapter_on(spec, tmp_path / "adapter", exclude_modules=["o_proj"])

    def merged(name, cards):
        monkeypatch.setattr("pytest_qlora.subjects.merge.worker.merge._CARDS", cards)
        merge(MergeJob(model=spec, adapter=adapter, into=into, dtype=None, output=tmp_path / name))
        return load_file(tmp_path / name / "model.safetensors")

    expected = merged("whole", ())
    engine_for(spec, adapter)  # The merge takes over this load.
    torch.testing.assert_close(merged("by layer", (device,)), expected)
