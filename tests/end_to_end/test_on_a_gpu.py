"""What only a card can show. CI has none: run `make test-gpu` on one before changing a CUDA path."""

import subprocess
import sys

import pytest

from pytest_qlora import GiB, MiB
from pytest_qlora.lab.gpus import visible_gpus
from pytest_qlora.subjects.memory.evidence import InventoryJob, PagingJob
from pytest_qlora.subjects.quality.measure.cohorts import Cohorts
from tests.subjects.memory.test_contracts import measured_as_walked
from tests.subjects.quality.test_logit_scorers import TABLES
from tests.support.project import QUALITY

GPUS = visible_gpus()
pytestmark = pytest.mark.skipif(not GPUS, reason="needs an NVIDIA GPU")

SLOW_NOW_AND_THEN = """
    import itertools, time
    calls, embedding = itertools.count(1), setup.model.get_input_embeddings()
    embedding.register_forward_pre_hook(lambda *_: time.sleep(0.5 * (next(calls) % 7 == 0)))
"""


def test_pagings_controls_are_caught_even_among_slow_passes(project, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", GPUS[0])
    project.use("paging")
    project.edit("training/sft.py", "    return SFT", f"{SLOW_NOW_AND_THEN}    return SFT")
    project.recipe["training"] |= {"optim": "paged_adamw_8bit", "gradient_accumulation_steps": 4}
    outcome = project.run()
    assert outcome.statuses("paging") == ["held"], outcome.text
    assert outcome.statuses("paging", "Untimed") == outcome.statuses("paging", "StalledOptimizer") == ["caught"]
    timed = [[len(found[side]["step_seconds"]) for side in ("paged", "twin")] for found in outcome.evidence("Paging")]
    assert sorted(timed) == [[0, 0], [100, 100], [100, 100]]


def test_a_stalled_optimizer_escapes_a_timing_that_is_constant(project, monkeypatch, gut):
    def constant(timings):
        sides = {name: side.model_copy(update={"step_seconds": [1.0] * 100}) for name, side in timings}
        return timings.model_copy(update=sides)

    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", GPUS[0])
    project.use("paging")
    project.recipe["training"]["optim"] = "paged_adamw_8bit"
    gut(PagingJob, constant)
    outcome = project.run()
    assert outcome.statuses("paging") == ["held"], outcome.text
    assert outcome.statuses("paging", "StalledOptimizer") == ["escaped"]


def test_unregistered_weights_are_caught_only_by_the_allocators_count(project, monkeypatch, gut):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", GPUS[0])
    project.use("quantized-base")
    outcome = project.run()
    assert {base["device"] for base in outcome.evidence("Inventory")} == {"cuda"}
    assert outcome.statuses("quantized-base") == ["held"], outcome.text
    assert outcome.statuses("quantized-base", "UnregisteredWeights") == ["caught"]
    gut(InventoryJob, measured_as_walked)
    assert project.run().statuses("quantized-base", "UnregisteredWeights") == ["escaped"]


def test_logit_scorers_give_the_cpus_scores_in_fp32(project, monkeypatch):
    adapter = {"path": str(project.candidate().path)}
    project.recipe = {"base": project.recipe["base"] | {"dtype": "float32"}, "adapter": adapter, "cohorts": TABLES}

    def scores(device):
        lab = project.lab()
        assert lab.machine.kind == device
        cohorts = Cohorts(lab)
        return [side.score for name in TABLES for pair in cohorts[name].pairs for side in (pair.base, pair.adapter)]

    expected = scores("cpu")
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", GPUS[0])
    assert scores("cuda") == pytest.approx(expected, abs=1e-4)


def test_the_gate_promotes_on_the_card_and_not_after_its_adapter_is_emptied(project, monkeypatch, qlora):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", GPUS[0])
    project.use("environment", "data", "label-masks", "memory-ledger", "resume", *QUALITY, "clean-load", "merge")
    adapter = project.copy_of_the_candidate("tuned")
    project.recipe["adapter"] = {"path": "tuned"}
    outcome = project.run("-m", "gpu")
    assert outcome.decision == "PROMOTE", outcome.text
    assert [qlora(command).code for command in ("verify", "promote")] == [0, 0]
    project.overwrite_tensors(adapter, "lora_B", b"\0")
    assert project.run("-m", "gpu", "-k", "task_gain").decision == "REJECT"
    assert qlora("promote").code == 1


@pytest.mark.parametrize("lacking", ["nothing", "sizes", "memory"])
def test_the_context_is_counted_where_nvml_lacks_figures(lacking):
    """Under WSL it lists processes without sizes, and on unified memory it has no figure for the card."""
    script = f"""if True:
        import os, types, pynvml
        from pytest_qlora.subjects.memory.worker.meters import CudaMeter
        def unsupported(*_, **__):
            raise pynvml.NVMLError(pynvml.NVML_ERROR_NOT_SUPPORTED)
        if {lacking!r} == "sizes":
            listed = [types.SimpleNamespace(pid=os.getpid(), usedGpuMemory=None)]
            pynvml.nvmlDeviceGetComputeRunningProcesses = lambda card: listed
        if {lacking!r} == "memory":
            pynvml.nvmlDeviceGetMemoryInfo = unsupported
        print(CudaMeter().peaks().outside)
    """
    outside = int(subprocess.run([sys.executable, "-c", script], check=True, capture_output=True).stdout.split()[-1])
    assert 100 * MiB < outside < 2 * GiB
