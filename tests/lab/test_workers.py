"""The cache, the locks and real worker processes."""

import fcntl
import os
import subprocess
import sys
import time

import psutil
import pytest

from pytest_qlora.core.errors import BadInput, MeasurementFailed
from pytest_qlora.core.usercode import code_digest
from pytest_qlora.engine.evidence import ProbeJob
from pytest_qlora.lab.candidate import candidate

PROBES = """
import os, pathlib, time

def count(model, tokenizer, *, file):
    with open(file, "a") as stream:
        stream.write("x")
    return len(open(file).read())

def crash(model, tokenizer):
    os.abort()

def wait(model, tokenizer, *, until):
    pathlib.Path(until + ".pid").write_text(str(os.getpid()))
    deadline = time.time() + 60
    while not os.path.exists(until) and time.time() < deadline:
        time.sleep(0.05)
    return "finished"
"""


def probe(lab, name, **arguments):
    (lab.recipe.root / "probes.py").write_text(PROBES)
    function = lab.function(f"probes.py:{name}")
    return ProbeJob(label=name, model=lab.model, adapter=candidate(lab).pinned, function=function, arguments=arguments)


def test_evidence_is_measured_once_unless_damaged_or_fresh_is_asked(project):
    lab = project.lab()
    job = probe(lab, "count", file=str(project.root / "calls"))
    assert [lab.workers.measure(job).value for _ in range(2)] == [1, 1]
    entry = lab.workers.cache / "evidence" / f"{lab.workers.key(job)}.json"
    entry.write_text(entry.read_text().replace('"value":1', '"value":7'))
    assert lab.workers.measure(job).value == 2
    lab.workers.fresh_since = time.time()
    assert [lab.workers.measure(job).value for _ in range(2)] == [3, 3]


def test_a_crash_keeps_what_had_finished(project, no_workers):
    lab = project.lab()
    first = probe(lab, "count", file=str(project.root / "calls"))
    with pytest.raises(MeasurementFailed, match="crash: the worker was killed by SIGABRT"):
        lab.workers.measure_all([first, probe(lab, "crash")])
    with no_workers():
        assert lab.workers.measure(first).value == 1


@pytest.mark.slow
def test_a_stalled_worker_is_an_error_and_is_killed(project):
    lab = project.lab()
    lab.workers.measure(probe(lab, "count", file=str(project.root / "warm")))
    lab.workers.stall_seconds = 4
    with pytest.raises(MeasurementFailed, match="timed out"):
        lab.workers.measure(probe(lab, "wait", until=str(project.root / "never")))
    wait_for(lambda: not running(int((project.root / "never.pid").read_text())))


@pytest.mark.slow
def test_an_orphaned_worker_keeps_the_device_and_caches_its_evidence(project, monkeypatch, no_workers):
    lab, go = project.lab(), project.root / "go"
    job = probe(lab, "wait", until=str(go))
    project.use()
    project.add_contract("own", f'def test_own(probe):\n    assert probe("probes.py:wait", until="{go}")')
    project.save()
    with subprocess.Popen([sys.executable, "-m", "pytest", "contracts"], stdout=subprocess.DEVNULL) as parent:
        wait_for((project.root / "go.pid").exists)
        parent.kill()
    lock = os.open(lab.workers.device_lock, os.O_RDONLY)
    with pytest.raises(BlockingIOError):
        fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
    os.close(lock)
    go.touch()
    with no_workers():
        assert lab.workers.measure(job).value == "finished"


def test_an_interrupted_candidate_resumes_from_its_checkpoint(project):
    project.recipe["training"] |= {"max_steps": 6, "save_steps": 2}
    project.edit("training/sft.py", "def build_trainer", "def plain")
    project.write("training/sft.py", (project.root / "training/sft.py").read_text().split("if __name__")[0] + DIES_ONCE)
    with pytest.raises(MeasurementFailed, match="SIGKILL"):
        project.candidate()
    assert project.candidate().path.is_dir()
    assert (project.root / "steps").read_text().split() == ["1", "2", "3", "4", "5", "5", "6"]


DIES_ONCE = """
import os, transformers

class Dies(transformers.TrainerCallback):
    def on_step_end(self, args, state, control, **_):
        with open("steps", "a") as file:
            print(state.global_step, file=file)
        if open("steps").read().split() == list("12345"):
            os.kill(os.getpid(), 9)

def build_trainer(setup):
    trainer = plain(setup)
    trainer.add_callback(Dies())
    return trainer
"""


def test_the_candidate_outlives_the_cache(project, no_workers):
    path = project.candidate().path
    lab = project.lab()
    lab.workers.fresh_since = time.time()
    assert lab.machine.kind == "cpu"
    with no_workers():
        assert candidate(lab).path == path


def test_a_trainer_that_ignores_the_recipes_batch_is_refused(project):
    project.edit("training/sft.py", "**setup.training", '**setup.training | {"per_device_train_batch_size": 2}')
    with pytest.raises(BadInput, match="per_device_train_batch_size = 16 but uses 2"):
        project.candidate()


def test_a_trainers_digest_follows_its_imports(tmp_path):
    (tmp_path / "lib").mkdir()
    (tmp_path / "train.py").write_text("import json\nfrom lib import helper\ndef build(): ...")
    (tmp_path / "lib/helper.py").write_text("from .deep import RATE")
    (tmp_path / "lib/deep.py").write_text("RATE = 1")
    before = code_digest("train.py:build", tmp_path)
    (tmp_path / "unrelated.py").write_text("RATE = 3")
    assert code_digest("train.py:build", tmp_path) == before
    (tmp_path / "lib/deep.py").write_text("RATE = 2")
    assert code_digest("train.py:build", tmp_path) != before


def running(pid):
    return psutil.pid_exists(pid) and psutil.Process(pid).status() != psutil.STATUS_ZOMBIE


def wait_for(condition):
    deadline = time.monotonic() + 120
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.05)
