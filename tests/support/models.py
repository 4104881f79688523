"""Fixtures that build tiny models, and keep them between runs."""

import functools
import subprocess
import sys
from pathlib import Path

import pytest

from pytest_qlora.core.files import building, file_digest
from pytest_qlora.lab.environment import library_versions
from tests.support import adapters, families, tiny
from tests.support.project import REPOSITORY


def built_by(module, *arguments):
    """Run the module as a script that builds a tiny model, and return the model's folder.

    The folder is reused by later runs, until the module's source or the version of torch changes.
    """
    source = Path(module.__file__)
    name = "-".join([source.stem, *arguments, file_digest(source)[:12], library_versions()["torch"]])
    folder = REPOSITORY / ".pytest_cache" / name
    if not folder.is_dir():
        with building(folder) as part:
            subprocess.run([sys.executable, source, part, *arguments], check=True, capture_output=True)
    return folder


@pytest.fixture(scope="session")
def random_base(tmp_path_factory):
    """`random_base(architecture)` returns the folder of a tiny model with random weights."""
    return functools.cache(lambda architecture: adapters.save_base(architecture, tmp_path_factory.mktemp(architecture)))


@pytest.fixture(scope="session")
def family():
    """`family("qwen3+tools")` returns a folder with that model's base, adapter and rows. See families.py."""
    return functools.cache(lambda name: built_by(families, name))


@pytest.fixture(scope="session")
def tiny_base():
    return built_by(tiny)
