"""The real programs of llama.cpp and Ollama, which `make servers` installs, on loopback."""

import os
import socket

import pytest

from tests.conftest import built_by
from tests.support import servable
from tests.support.project import REPOSITORY

INSTALLED = REPOSITORY / ".servers"


@pytest.fixture(scope="session")
def servable_models():
    return built_by(servable)


@pytest.fixture(scope="session")
def programs():
    if not (INSTALLED / ".installed").exists():
        pytest.skip("`make servers` installs llama.cpp and Ollama")
    return INSTALLED / "llama.cpp" / "bin"


@pytest.fixture
def router(programs, servable_models, project, monkeypatch, shared_folder):
    """A project whose adapter routes tickets. Ollama's address is a port of ours on which nothing listens."""
    monkeypatch.setenv("PATH", os.pathsep.join(map(str, [os.environ["PATH"], programs, INSTALLED / "ollama" / "bin"])))
    monkeypatch.setenv("LLAMA_ARG_THREADS", "1")
    monkeypatch.setenv("LLAMA_CPP_DIR", str(INSTALLED / "source"))
    project.write_rows("task.jsonl", servable.task_rows()[80:])
    project.write_rows("places.jsonl", servable.general_rows()[:80])
    project.recipe = {
        "base": {"model": str(servable_models / "base")},
        "adapter": {"path": str(servable_models / "adapter")},
        "cohorts": {
            "task": {"data": "task.jsonl", "system": servable.SYSTEM},
            "places": {"data": "places.jsonl", "scorer": "rouge_l", "answer_tokens": 80},
        },
    }
    project.use("task-gain", "regression", "habits")
    project.save()
    with socket.socket() as ours:
        ours.bind(("127.0.0.1", 0))
        monkeypatch.setenv("OLLAMA_HOST", f"127.0.0.1:{ours.getsockname()[1]}")
        monkeypatch.setenv("OLLAMA_MODELS", str(project.root / "ollama"))
        yield project
