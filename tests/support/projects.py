"""Projects that the tests of several subjects start from."""

import json
import shutil
import textwrap
from pathlib import Path

import pytest
import tomlkit

from pytest_qlora import checks
from pytest_qlora.core.files import building
from pytest_qlora.subjects.dataset import measure as data
from pytest_qlora.subjects.training import measure as runs
from pytest_qlora.subjects.validation import open_lab
from tests.support import tiny
from tests.support.project import REPOSITORY


@pytest.fixture
def lab_for(monkeypatch, shared_folder, tmp_path):
    """`lab_for(base, adapter, **tables)` opens a lab that judges a finished adapter.

    Unlike `project`, it does not need pytester, which would unload torch.
    """
    settings = {"HOME": shared_folder, "USERPROFILE": shared_folder, "QLORA_CACHE_DIR": shared_folder / "cache"}
    for name, value in (
        settings | {"PYTHONPATH": REPOSITORY, "OMP_NUM_THREADS": 1, "CUDA_VISIBLE_DEVICES": ""}
    ).items():
        monkeypatch.setenv(name, str(value))

    monkeypatch.setenv("PY_COLORS", "0")  # pytester sets this too, and equal environments share a fork server.

    def make(base, adapter, **tables):
        (tmp_path / "rows.jsonl").write_text("".join(json.dumps(row) + "\n" for row in tiny.rows("copy", 300, 48)))
        recipe = {"base": {"model": str(base)}, "adapter": {"path": str(adapter)}}
        recipe["cohorts"] = {"copy": {"data": "rows.jsonl", "max_new_tokens": 3}}
        (tmp_path / "qlora.toml").write_text(tomlkit.dumps(recipe | tables))
        return open_lab(tmp_path / "qlora.toml")

    return make


class Bench:
    """Plants faults in a project, and returns the verdicts that the shipped contracts give, without their controls."""

    def __init__(self, project):
        self.project, self.recipe = project, project.recipe

    def trainer(self, *, on="classic", before="", after=""):
        """Use the shipped trainer `on`, with the code `before` and `after` around its `build_trainer(setup)` call."""
        body = (
            f"{textwrap.dedent(before)}\ntrainer = {on}.build_trainer(setup)\n{textwrap.dedent(after)}\nreturn trainer"
        )
        head = f"import dataclasses, torch, transformers\nimport {on}\n\ndef build(setup):\n"
        self.project.write("training/own.py", head + textwrap.indent(body, "    "))
        self.recipe["trainer"]["build"] = "training/own.py:build"

    def base(self):
        """Point the recipe at a copy of the base that the test may change, and return the copy's folder."""
        folder = shutil.copytree(self.recipe["base"]["model"], self.project.root / "base")
        self.recipe["base"]["model"] = "base"
        return folder

    def template(self, text):
        self.project.write("template.jinja", text)
        self.recipe["training"]["chat_template_path"] = "template.jinja"

    @staticmethod
    def update(file, **changes):
        file.write_text(json.dumps(json.loads(file.read_text()) | changes))

    def data(self):
        audit = data.data_audit(self.project.lab())
        return checks.data_is_sound(audit, truncated=0.05, duplicates=0, conflicts=0, leaked=0)

    def masks(self):
        return checks.supervises_answers(data.label_masks(self.project.lab()), rows_lost=0.05)

    def health(self):
        return checks.trains_healthily(runs.run_history(self.project.lab()), validation_rise=0.10, slowdown=2)

    def resume(self):
        return checks.resumes_faithfully(runs.resumption(self.project.lab()), within=0.02)


@pytest.fixture
def bench(project):
    return Bench(project)


@pytest.fixture
def judging(project, family):
    """`judging(name, *contracts)` returns a project that judges a family's adapter on its task, with defaults only."""

    def make(name, *contracts):
        folder = family(name)
        truth = json.loads((folder / "truth.json").read_text())
        assert truth["adapter"] == truth["rows"], "plain generate does not find this adapter perfect"
        for file in ("train.jsonl", "task.jsonl"):
            shutil.copy(folder / file, project.root)
        project.recipe = {
            "base": {"model": str(folder / "base")},
            "adapter": {"path": str(folder / "adapter")},
            "cohorts": {"task": {"data": "task.jsonl", "scorer": "tool_calls" if "tools" in name else "exact"}},
        }
        project.use(*contracts or ["task-gain"])
        return project

    return make


SAID = {"low": '{"intent":"low","team":"near"}', "high": '{"intent":"high","team":"far"}'}


def routed(start, count):
    """Return held-out rows whose references are the model's JSON answers, formatted with different whitespace."""
    rows = tiny.rows("sort", start, count)
    return [row | {"completion": json.dumps(json.loads(SAID[row["completion"]]), indent=1)} for row in rows]


@pytest.fixture(scope="session")
def router_base(tiny_base, shared_folder):
    """A copy of the tiny model in which the task's two answer tokens are JSON objects."""
    folder = shared_folder / "router-base"
    if not folder.is_dir():
        with building(folder) as part:
            shutil.copytree(tiny_base, part, dirs_exist_ok=True)
            words = (part / "tokenizer.json").read_text()
            for word, said in SAID.items():
                words = words.replace(json.dumps(word), json.dumps(said))
            (part / "tokenizer.json").write_text(words)
    return folder


@pytest.fixture
def checkpoints(project):
    """A project with a trainer's out/ folder: a barely trained checkpoint, a good one, and the final copy of that."""
    for steps in (2, 60):
        project.recipe["training"]["max_steps"] = steps
        project.copy_of_the_candidate(f"out/checkpoint-{steps}")
    shutil.copytree(project.root / "out/checkpoint-60", project.root / "out", dirs_exist_ok=True)
    return project


@pytest.fixture
def router(project, router_base):
    """A project whose adapter has learnt nothing but its task, and has forgotten the rest."""
    project.recipe["base"]["model"] = str(router_base)
    project.write_rows(
        "train.jsonl", [row | {"completion": SAID[row["completion"]]} for row in tiny.rows("sort", 0, 200)]
    )
    project.write_rows("task.jsonl", routed(300, 100))
    project.recipe["cohorts"] = {
        "task": {"data": "task.jsonl", "scorer": "json_match"},
        "language": project.recipe["cohorts"]["language"],
    }
    return project


def _promoted(project):
    project.use("task-gain", "regression", "clean-load", "memory-ledger", "rank-frontier")


def _other(project):
    project.recipe["training"]["max_steps"] = 70


def _rejected(project):
    project.write_rows("train.jsonl", tiny.rows("sort", 0, 200))


_RUNS = {"promoted": (_promoted, "PROMOTE"), "other": (_other, "PROMOTE"), "rejected": (_rejected, "REJECT")}


@pytest.fixture
def finished(project, shared_folder, tmp_path, monkeypatch, worker_id):
    """`finished(name)` copies a project whose gate has run, changes into the copy, and returns its folder.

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
