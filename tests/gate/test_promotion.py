"""Promotion and rollback, also when they are killed, run out of disk or run concurrently."""

import os
import random
import resource
import shutil
import signal
import sys
from pathlib import Path

import pytest

from pytest_qlora.gate.promotion import damage_of
from pytest_qlora.gate.releases import Releases
from tests.support.receipts import RECEIPT, change_a_byte, load, package, save

pytestmark = pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")


@pytest.fixture
def two(finished, qlora, tmp_path):
    """A releases folder in which the first of two receipts has been promoted."""
    first, second = finished("promoted") / RECEIPT, finished("other") / RECEIPT
    releases = Releases(tmp_path / "releases")
    assert qlora("promote", first, "--releases", releases.folder).code == 0
    return releases, first, second


def _forked(action):
    if (pid := os.fork()) == 0:
        try:
            os._exit(action())
        finally:
            os._exit(70)
    return pid


def _status(pid):
    return os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])


def test_a_release_verifies_without_its_project(finished, qlora):
    root = finished("promoted")
    assert qlora("keygen").code == qlora("sign", "--key", "qlora.key").code == 0
    assert qlora("promote", "--key", "qlora.pub", "--json").json["version"] == "v1"
    current, run = root / "qlora-out/releases/current", load()["predicate"]
    assert current.readlink() == Path("v1")
    assert {file.name for file in package().iterdir()} < {file.name for file in current.iterdir()}
    card = (current / "README.md").read_text()
    for fact in (run["base"]["weights_fingerprint"], run["inputs"]["train.jsonl"], "lora.r", "| task | 64 |"):
        assert fact in card
    assert f"peft=={run['environment']['libraries']['peft']}" in (current / "requirements.lock").read_text()
    (root / "train.jsonl").write_text("the project moves on")
    assert qlora("verify", current, "--key", "qlora.pub").code == 0
    change_a_byte(current / "adapter_model.safetensors")
    assert qlora("verify", current, "--json").codes == {"file.changed"}


def test_promotion_needs_a_verified_promote_and_unchanged_files(finished, qlora):
    finished("rejected")
    assert qlora("promote", "--json").codes == {"promote.decision"}
    save(load() | {"predicate": load()["predicate"] | {"decision": "PROMOTE", "reasons": []}})
    assert qlora("promote", "--json").codes == {"decision.mismatch"}
    assert not Path("qlora-out/releases").exists()
    finished("promoted")
    change_a_byte(package() / "adapter_model.safetensors")
    assert qlora("promote", "--json").codes == {"file.changed"}
    shutil.rmtree(package())
    assert qlora("promote", "--json").codes == {"file.missing"}
    assert not Path("qlora-out/releases").exists()


def test_rollback_and_history(two, qlora):
    releases, first, second = two
    there = ("--releases", releases.folder)
    assert "none to go back to" in qlora("rollback", *there).text
    assert [qlora("promote", second, *there, "--json").json["version"] for _ in range(2)] == ["v2", "v2"]
    assert qlora("rollback", *there, "--json").json["version"] == releases.current() == "v1"
    assert qlora("rollback", "v7", *there).code == 2
    history = qlora("history", *there, "--json").json
    assert [(m["action"], m["version"]) for m in history["moves"]] == [
        ("promote", "v1"),
        ("promote", "v2"),
        ("rollback", "v1"),
    ]
    assert "* v1" in qlora("history", *there).text

    change_a_byte(releases.folder / "v2/adapter_model.safetensors")
    assert qlora("rollback", "v2", *there, "--json").codes == {"file.changed"}
    assert qlora("promote", second, *there, "--json").json["version"] == "v3"
    assert qlora("promote", first, *there, "--json").json["version"] == "v1"


@pytest.mark.slow
def test_a_kill_at_any_step_leaves_the_old_state_or_the_new(two, qlora, tmp_path):
    """SIGKILL just before each operation on the releases' files in turn, until a promotion gets through."""
    before, _, second = two
    assert qlora("verify", second).code == 0
    seen = set()
    for step in range(1000):
        if step > 3 and random.Random(step).random() < 0.7 and "v2 is there" not in seen:
            continue  # The many steps of copying are sampled.
        releases = Releases(shutil.copytree(before.folder, tmp_path / f"killed-{step}", symlinks=True))

        def promote(left=step, folder=releases.folder):
            def count_down(event, arguments):
                nonlocal left
                if str(folder) in str(arguments[:2]) and (left := left - 1) < 0:
                    os.kill(os.getpid(), signal.SIGKILL)

            sys.addaudithook(count_down)
            return qlora("promote", second, "--releases", folder).code

        status = _status(_forked(promote))
        seen |= {releases.current(), *(["v2 is there"] if "v2" in releases.versions() else [])}
        assert [move.version for move in releases.moves()][-1] == releases.current()
        assert not [damage for version in releases.versions() for damage in damage_of(releases.folder / version)]
        assert qlora("promote", second, "--releases", releases.folder, "--json").json["version"] == "v2"
        assert [move.version for move in releases.moves()] == ["v1", "v2"]
        assert not list(releases.folder.glob(".*.part"))
        if status != -signal.SIGKILL:
            break
    assert (status, seen) == (0, {"v1", "v2", "v2 is there"})
    assert step > 20


def test_a_full_disk_changes_nothing(two, qlora):
    releases, _, second = two

    def promote():
        resource.setrlimit(resource.RLIMIT_FSIZE, (2000, 2000))
        return qlora("promote", second, "--releases", releases.folder).code

    assert _status(_forked(promote)) == 2
    assert sorted(path.name for path in releases.folder.iterdir()) == [".lock", "current", "history.json", "v1"]
    assert qlora("promote", second, "--releases", releases.folder, "--json").json["version"] == "v2"


def test_concurrent_promotions_each_get_a_version(two, qlora, tmp_path):
    _, *receipts = two
    releases = Releases(tmp_path / "raced")
    racers = [_forked(lambda r=r: qlora("promote", r, "--releases", releases.folder).code) for r in receipts * 2]
    assert [_status(pid) for pid in racers] == [0] * 4
    assert releases.versions() == ["v1", "v2"]
    assert not [damage for version in releases.versions() for damage in damage_of(releases.folder / version)]
    moves = releases.moves()
    assert [move.previous for move in moves] == [None, *(move.version for move in moves[:-1])]
    assert moves[-1].version == releases.current()
