import functools
import json
import shutil

import pytest

from tests.conftest import built_by
from tests.support import families


@pytest.fixture(scope="session")
def family():
    """The folder of a family's base, adapter and rows, by a name such as "qwen3+tools"."""
    return functools.cache(lambda name: built_by(families, name))


@pytest.fixture
def judging(project, family):
    """A project that judges a family's adapter on its task, with no setting of its own."""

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
