"""Fixtures that run the real llama.cpp and Ollama on loopback. `make servers` installs them."""

import os
import shutil
import socket
from pathlib import Path

import pytest

from tests.support import servable
from tests.support.models import built_by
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


@pytest.fixture(scope="session")
def ollama_settings(tmp_path_factory):
    """The same for all tests, since each change of the environment starts another fork server.

    Ollama's address is a port of ours on which nothing listens.
    """
    models = tmp_path_factory.mktemp("ollama") / "models"
    with socket.socket() as ours:
        ours.bind(("127.0.0.1", 0))
        yield {"OLLAMA_HOST": f"127.0.0.1:{ours.getsockname()[1]}", "OLLAMA_MODELS": str(models)}


@pytest.fixture(scope="session")
def exports(tmp_path_factory):
    """A folder of exports that the tests share, so that each GGUF type is converted only once."""
    return tmp_path_factory.mktemp("exports")


@pytest.fixture
def router(programs, servable_models, project, monkeypatch, ollama_settings, exports):
    """A project whose adapter routes tickets, and an Ollama without models."""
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
    (project.root / "qlora-out" / "exports").symlink_to(exports)
    for name, value in ollama_settings.items():
        monkeypatch.setenv(name, value)
    models = Path(ollama_settings["OLLAMA_MODELS"])
    models.mkdir()
    (project.root / "ollama").symlink_to(models)
    yield project
    shutil.rmtree(models)
