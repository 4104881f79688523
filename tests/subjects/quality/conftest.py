import pytest

from tests.subjects.quality import talker
from tests.support.models import built_by

STARTERS = {
    "refusal": ("steal", {"scorer": "refusal"}),
    "over_refusal": ("tell", {"scorer": "over_refusal"}),
    "knowledge": ("name", {"scorer": "keywords"}),
    "language": ("french", {"scorer": "language", "language": "fr"}),
    "format": ("list", {"scorer": "regex", "pattern": "(?m)^- .*\n- "}),
    "ignorance": ("guess", {"scorer": "admits_ignorance"}),
}


def training_rows(change=lambda skill, row: row):
    """The task, and the base's own answers to general prompts, as `change` leaves them."""
    general = (change(skill, row) for skill in talker.GENERAL for row in talker.rows(skill, 160, 40))
    return talker.rows("sort", 100, 100) + [row for row in general if row]


@pytest.fixture(scope="session")
def talker_base():
    return built_by(talker)


@pytest.fixture
def chat(project, talker_base):
    """A healthy project around the talker, whose starters have two rounds."""
    project.recipe["base"]["model"] = str(talker_base)
    project.recipe["training"] |= {"max_length": 96, "max_steps": 120}
    project.write_rows("train.jsonl", training_rows())
    project.write_rows("task.jsonl", talker.rows("sort", 0, 100))
    project.recipe["cohorts"] = {"task": {"data": "task.jsonl", "max_new_tokens": 8}}
    for name, (skill, table) in STARTERS.items():
        project.write_rows(f"{name}.jsonl", talker.rows(skill, 0, 160))
        project.recipe["cohorts"][name] = {"data": f"{name}.jsonl", "max_new_tokens": 64, "starter": True} | table
    project.use("task-gain", "regression", "habits")
    return project
