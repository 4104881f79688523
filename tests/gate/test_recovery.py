"""Listing and pruning the cache, and runs that are killed or run out of disk."""

import contextlib
import os
import random
import resource
import shutil
import subprocess
import sys
import time
from pathlib import Path

import psutil
import pytest

from pytest_qlora.lab.cache import in_use
from tests.support.receipts import RECEIPT, change_a_byte

GATE = [sys.executable, "-m", "pytest", "contracts", "--qlora-gate"]


@pytest.fixture
def cache(project, tmp_path, monkeypatch):
    """A warm cache that no other test shares."""
    assert project.gate().decision == "PROMOTE"
    copy = shutil.copytree(
        os.environ["QLORA_CACHE_DIR"], tmp_path / "cache", ignore=shutil.ignore_patterns("runs", ".*")
    )
    monkeypatch.setenv("QLORA_CACHE_DIR", str(copy))
    return copy


def test_the_cache_command_lists_and_prunes_only_its_own_files(cache, qlora):
    (theirs := cache / "rows" / "notes.txt").write_text("not ours")
    listed = qlora("cache", "--json").json
    entries = sorted((cache / "evidence").iterdir())
    assert listed["parts"]["evidence"] == {"items": len(entries), "size_bytes": sum(e.stat().st_size for e in entries)}
    assert qlora("cache", "prune", "--json").json["items"] == 0
    os.utime(entries[0], (time.time() - 31 * 86400,) * 2)
    assert qlora("cache", "prune", "--dry-run", "--json").json["items"] == 1
    with in_use(cache):
        assert "a run is using" in qlora("cache", "prune").text
    assert entries[0].exists()
    assert qlora("cache", "prune").code == 0
    assert not entries[0].exists()
    assert qlora("cache", "prune", "--max-size", "20 KiB").code == 0
    assert 0 < qlora("cache", "list", "--json").json["size_bytes"] <= 20 * 1024
    assert qlora("cache", "prune", "--all").code == 0
    assert (qlora("cache", "--json").json["items"], theirs.exists()) == (0, True)
    assert qlora("verify", "--json").json["files"]["absent"] == []


@pytest.mark.slow
def test_runs_killed_at_random_moments_recover(project, cache, qlora):
    """Every entry is damaged first, so that the kills fall among measurements and cache writes."""
    healthy = project.gate().receipt["predicate"]["evidence"]
    damaged = {}
    for entry in (cache / "evidence").iterdir():
        change_a_byte(entry)
        damaged[entry] = entry.read_bytes()
    chance = random.Random(0)
    for _ in range(2):
        run = subprocess.Popen(GATE, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
        # The delay is counted in writes, since a fast machine could finish within any fixed time.
        for _ in range(chance.randint(2, 6)):
            written = (cache / "evidence").stat().st_mtime_ns
            while run.poll() is None and (cache / "evidence").stat().st_mtime_ns == written:
                time.sleep(0.001)
        _kill_with_its_children(run)
        assert not RECEIPT.exists()
    assert project.gate().receipt["predicate"]["evidence"] == healthy
    assert any(entry.read_bytes() != before for entry, before in damaged.items())
    assert qlora("verify").code == 0


def _kill_with_its_children(run):
    for process in (parent := psutil.Process(run.pid), *parent.children(recursive=True)):
        with contextlib.suppress(psutil.NoSuchProcess):
            process.kill()
    assert run.wait() == -9


@pytest.mark.slow
def test_a_full_disk_leaves_no_receipt_and_fails_the_run(project):
    assert project.gate().decision == "PROMOTE"

    def limit():
        resource.setrlimit(resource.RLIMIT_FSIZE, (40_000, 40_000))

    done = subprocess.run(GATE, capture_output=True, text=True, preexec_fn=limit)
    assert done.returncode == pytest.ExitCode.INTERNAL_ERROR
    assert "cannot write the receipt" in done.stdout
    assert "Traceback" not in done.stdout + done.stderr
    assert sorted(path.name for path in Path("qlora-out").iterdir()) == ["candidates", "receipts"]
    assert len(list(Path("qlora-out/receipts").iterdir())) == 1
    assert project.gate().decision == "PROMOTE"
