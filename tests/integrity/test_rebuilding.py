"""Outputs appear whole or not at all, and a folder that we built is rebuilt if it is damaged."""

import os
import resource
import shutil
import subprocess
import sys

import pytest

from pytest_qlora import faults
from pytest_qlora.core.errors import BadInput, MeasurementFailed
from pytest_qlora.core.files import _scratch, building, folder_digests, write_atomically, write_new
from pytest_qlora.core.integrity import SEAL
from pytest_qlora.lab.candidate import candidate
from pytest_qlora.subjects.merge.folder import merged_folder
from pytest_qlora.subjects.package.measure import build_package
from tests.lab.test_workers import DIES_ONCE
from tests.support import tiny


def weights_of(folder):
    return next(folder.glob("*.safetensors"))


DAMAGE = {
    "cut": lambda folder: os.truncate(weights_of(folder), 100),
    "changed": lambda folder: weights_of(folder).write_bytes(weights_of(folder).read_bytes()[:-4] + b"\1\2\3\4"),
    "lost": lambda folder: (folder / "tokenizer.json").unlink(),
    "stray": lambda folder: (folder / ".DS_Store").touch(),
}
DERIVED = {
    "planted": lambda lab: candidate(lab, faults.ZeroedAdapter()).path,
    "package": lambda lab: build_package(lab).path,
    "merged": lambda lab: merged_folder(lab, candidate(lab), planted=False).path,
}


@pytest.mark.parametrize("what", DERIVED)
def test_a_damaged_folder_is_built_again(project, what):
    project.recipe["training"]["max_steps"] = 3  # An adapter of this test's own, since the cache is shared.
    project.recipe["training"]["seed"] = list(DERIVED).index(what)
    folder = DERIVED[what](project.lab())
    whole = folder_digests(folder) | {SEAL: ""}
    for damage in DAMAGE.values():
        damage(folder)
        assert folder_digests(DERIVED[what](project.lab())) | {SEAL: ""} == whole


def test_a_copied_merge_is_not_made_again(project, no_workers):
    folder = DERIVED["merged"](project.lab())
    shutil.copytree(folder.rename("moved"), folder)
    with no_workers():
        assert DERIVED["merged"](project.lab()) == folder


def test_a_candidate_that_cannot_be_read_is_set_aside_and_trained_again(project):
    project.recipe["training"] |= {"max_steps": 3, "seed": 77}
    first = project.candidate()
    DAMAGE["cut"](first.path)
    assert project.candidate().files == first.files
    assert weights_of(next(project.root.glob("qlora-out/damaged/*"))).stat().st_size == 100


@pytest.mark.thorough
def test_a_truncated_checkpoint_falls_back_to_the_one_before(project):
    project.recipe["training"] |= {"max_steps": 6, "save_steps": 2, "seed": 78}
    project.edit("training/sft.py", "def build_trainer", "def plain")
    project.write("training/sft.py", (project.root / "training/sft.py").read_text().split("if __name__")[0] + DIES_ONCE)
    before = set(project.root.glob("qlora-out/candidates/*-checkpoints"))
    with pytest.raises(MeasurementFailed, match="SIGKILL"):
        project.candidate()
    for kept in set(project.root.glob("qlora-out/candidates/*-checkpoints")) - before:
        os.truncate(kept / "checkpoint-4/optimizer.pt", 100)
    project.candidate()
    assert "".join((project.root / "steps").read_text().split()) == "12345" + "3456"


def test_a_killed_writers_parts_are_cleared_and_a_living_writers_are_kept(tmp_path):
    dies = (
        "import os, pathlib; from pytest_qlora.core.files import building\nwith building(pathlib.Path('a')): os.abort()"
    )
    with building(tmp_path / "b") as living:
        subprocess.run([sys.executable, "-c", dies], cwd=tmp_path, check=False)
        assert len(list(tmp_path.glob(".*.part"))) == 2
        write_atomically(tmp_path / "c", "")
        assert list(tmp_path.glob(".*.part")) == [living]
    assert sorted(os.listdir(tmp_path)) == ["b", "c"]


def test_two_writers_that_clear_one_part_away_do_not_take_the_next(tmp_path):
    made = []

    def create(part):
        made.append(part)
        part.touch()
        if len(made) == 1:
            part.unlink()  # One writer clears it before it is locked.

    with _scratch(tmp_path / "a", create) as part:
        made[0].unlink(missing_ok=True)  # Another had opened it too, and acts only now.
        assert part.exists()


def test_a_folder_that_was_filled_meanwhile_is_an_error(tmp_path):
    (tmp_path / "out").mkdir()
    with pytest.raises(OSError, match="not empty"), building(tmp_path / "out", exist_ok=False):
        (tmp_path / "out" / "README.md").touch()
    assert [path.name for path in tmp_path.rglob("*")] == ["out", "README.md"]


def test_no_new_file_is_written_if_one_of_them_exists(tmp_path):
    (tmp_path / "b").write_text("theirs")
    with pytest.raises(BadInput, match="exists already"):
        write_new({tmp_path / "new" / "a": [b"a"], tmp_path / "b": [b"b"]})
    assert [(path.name, path.read_text()) for path in tmp_path.iterdir()] == [("b", "theirs")]


@pytest.mark.parametrize(
    ("command", "room"), [("split rows.jsonl --out new --test 0.6", 9000), ("keygen new/k", 100), ("init new", 9000)]
)
def test_on_a_full_disk_a_command_leaves_nothing_and_can_be_repeated(tmp_path, command, room):
    (tmp_path / "rows.jsonl").write_text("".join(f"{row}\n".replace("'", '"') for row in tiny.rows("copy", 0, 500)))
    line = [sys.executable, "-B", "-m", "pytest_qlora.cli", *command.split()]
    full = subprocess.run(
        line,
        cwd=tmp_path,
        capture_output=True,
        text=True,
        preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (room, room)),
    )
    assert (full.returncode, os.listdir(tmp_path)) == (2, ["rows.jsonl"])
    assert "File too large: new" in full.stderr
    assert subprocess.run(line, cwd=tmp_path, capture_output=True).returncode == 0
