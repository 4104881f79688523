import json
import shutil

import pytest

from pytest_qlora.core.files import building
from tests.support import tiny

SAID = {"low": '{"intent":"low","team":"near"}', "high": '{"intent":"high","team":"far"}'}


def routed(start, count):
    """Held-out rows, whose JSON is spelt otherwise than the model spells it."""
    rows = tiny.rows("sort", start, count)
    return [row | {"completion": json.dumps(json.loads(SAID[row["completion"]]), indent=1)} for row in rows]


@pytest.fixture(scope="session")
def router_base(tiny_base, shared_folder):
    """The tiny model, whose two answers to the task are JSON objects."""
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
    """out/, as a trainer leaves it: an adapter that has hardly begun, a good one, and the final copy of that."""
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
