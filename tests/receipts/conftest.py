"""Real receipts, made once. Each test gets its own copy of the project that they came from."""

import json
import shutil
from pathlib import Path

import pytest

from tests.support import tiny


def _promoted(project):
    project.use("task-gain", "regression", "clean-load", "memory-ledger", "rank-frontier")


def _other(project):
    project.recipe["training"]["max_steps"] = 70


def _rejected(project):
    project.write_rows("train.jsonl", tiny.rows("sort", 0, 200))


_RUNS = {"promoted": (_promoted, "PROMOTE"), "other": (_other, "PROMOTE"), "rejected": (_rejected, "REJECT")}


@pytest.fixture
def finished(project, shared_folder, tmp_path, monkeypatch, worker_id):
    """`finished(name)` is a copy of a project after its run, and the working directory.

    "promoted" has a package; "other" is another adapter, without one; "rejected" has forgotten what the base knew.
    """

    def copy(name) -> Path:
        kept = shared_folder / f"finished-{name}-{worker_id}"
        if not kept.is_dir():
            prepare, decision = _RUNS[name]
            monkeypatch.chdir(project.root)
            recipe, rows = json.dumps(project.recipe), (project.root / "train.jsonl").read_text()
            project.use("task-gain", "regression")
            prepare(project)
            outcome = project.gate()
            assert outcome.decision == decision, outcome.text
            shutil.copytree(project.root, kept, ignore=shutil.ignore_patterns("candidates", "__pycache__", ".*"))
            candidate = outcome.receipt["predicate"]["candidate_folder"]
            shutil.copytree(project.root / candidate, kept / candidate)
            project.recipe = json.loads(recipe)
            project.write("train.jsonl", rows)
        root = shutil.copytree(kept, tmp_path / name)
        monkeypatch.chdir(root)
        return root

    return copy
