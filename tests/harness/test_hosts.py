"""Several GPUs, and hosts that share no disk."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from pytest_qlora.lab.gpus import visible_gpus

SERVER = """
from execnet.gateway_base import get_execmodel
from execnet.script import socketserver

socketserver.execmodel = get_execmodel("main_thread_only")
listening = socketserver.bind_and_listen(("127.0.0.1", 0), socketserver.execmodel)
print(listening.getsockname()[1], flush=True)
socketserver.startserver(listening)
"""
# Each process notes, in the file that MEASURED names, the jobs that it really runs and the GPU that it was given.
CONFTEST = """
import json, os
from pytest_qlora.lab.workers import Workers

def noting(self, jobs, locks, run=Workers._run):
    with open(os.environ["MEASURED"], "a") as file:
        for job in jobs:
            print(json.dumps([job.label, job.digest(), self.environment["CUDA_VISIBLE_DEVICES"]]), file=file)
    run(self, jobs, locks)

Workers._run = noting
"""


@pytest.fixture
def measured(project, monkeypatch, tmp_path):
    monkeypatch.setenv("MEASURED", str(log := tmp_path / "measured"))
    return lambda: [json.loads(line) for line in log.read_text().splitlines()]


@pytest.fixture
def hosts(project, tmp_path):
    """Starts two socket servers on loopback, each with its own copy of the project and its own cache."""
    servers = []

    def start(cache=None):
        project.save()
        arguments = ["--dist=load"]
        for name in ("first", "second"):
            folder = shutil.copytree(project.root, tmp_path / name, ignore=shutil.ignore_patterns("qlora-out", ".*"))
            (folder / "conftest.py").write_text(CONFTEST * (cache is None))
            if cache:
                shutil.copytree(project.root / "qlora-out", folder / "qlora-out", symlinks=True)
            environment = os.environ | {"QLORA_CACHE_DIR": str(cache or folder / ".qlora_cache")}
            server = subprocess.Popen([sys.executable, "-c", SERVER], env=environment, stdout=subprocess.PIPE)
            servers.append(server)
            arguments.append(f"--tx=socket=127.0.0.1:{int(server.stdout.readline())}//chdir={folder}")
        return arguments

    yield start
    for server in servers:
        server.kill()
        server.wait()
        server.stdout.close()


@pytest.mark.parametrize(("listed", "gpus"), [("", []), ("-1", []), ("2, 0", ["2", "0"]), ("1,-1,2", ["1"])])
def test_visible_gpus(monkeypatch, listed, gpus):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", listed)
    assert visible_gpus() == gpus


@pytest.mark.slow
def test_auto_gives_each_gpu_a_worker_and_measures_once(project, measured, monkeypatch):
    """torch finds neither card and measures on the CPU, but each worker is given its own."""
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "97,98")
    project.write("conftest.py", CONFTEST)
    outcome = project.gate("-n", "auto", process=True)
    assert outcome.decision == "PROMOTE"
    assert "2 workers" in outcome.text
    assert {gpu for _, _, gpu in measured()} == {"97", "98"}
    jobs = [digest for label, digest, _ in measured() if label != "checking the recipe"]
    assert len(jobs) == len(set(jobs)) > 8


@pytest.mark.slow
def test_two_hosts_give_the_serial_results_and_the_package(project, measured, hosts, qlora):
    project.use("task-gain", "regression", "clean-load")
    serial = project.gate().receipt
    shutil.rmtree(project.root / "qlora-out")
    outcome = project.gate(*hosts(), process=True)
    assert (outcome.code, outcome.decision) == (0, "PROMOTE"), outcome.text
    assert outcome.receipt["subject"] == serial["subject"]
    assert outcome.receipt["predicate"]["inputs"].pop("conftest.py")  # Only the hosts have one.
    for key in ("evidence", "planned", "inputs", "environment", "other_environments"):
        assert outcome.receipt["predicate"][key] == serial["predicate"][key]
    jobs = [digest for label, digest, _ in measured() if label != "checking the recipe"]
    assert len(jobs) == len(set(jobs))
    assert [label for label, _, _ in measured()].count("training the candidate") == 1
    assert qlora("verify", "--json").json["files"]["absent"] == ["conftest.py"]
    assert qlora("promote").code == 0


@pytest.mark.slow
def test_a_killed_host_gives_hold(project, hosts):
    assert project.gate().decision == "PROMOTE"
    kill = "    if planted is None:\n        __import__('os').kill(__import__('os').getpid(), 9)\n"
    project.edit("contracts/test_task_gain.py", "(cohorts):\n", f"(cohorts, planted):\n{kill}")
    outcome = project.gate(*hosts(Path(os.environ["QLORA_CACHE_DIR"])), process=True)
    assert (outcome.code, outcome.decision) == (1, "HOLD")
    assert "crashed" in outcome.reasons
    assert "INTERNALERROR" not in outcome.text
