import functools
import json

import pytest
import tomlkit

from pytest_qlora.measure.validation import open_lab
from tests.adapter import kinds
from tests.support import tiny
from tests.support.project import REPOSITORY


@pytest.fixture(scope="session")
def random_base(tmp_path_factory):
    """The folder of a tiny model with random weights, by architecture."""
    return functools.cache(lambda architecture: kinds.save_base(architecture, tmp_path_factory.mktemp(architecture)))


@pytest.fixture
def lab_for(monkeypatch, shared_folder, tmp_path):
    """A lab that judges a finished adapter. Unlike `project` it needs no pytester, which would unload torch."""
    settings = {"HOME": shared_folder, "USERPROFILE": shared_folder, "QLORA_CACHE_DIR": shared_folder / "cache"}
    for name, value in (
        settings | {"PYTHONPATH": REPOSITORY, "OMP_NUM_THREADS": 1, "CUDA_VISIBLE_DEVICES": ""}
    ).items():
        monkeypatch.setenv(name, str(value))

    monkeypatch.setenv("PY_COLORS", "0")  # As under pytester, so that both use one fork server.

    def make(base, adapter, **tables):
        (tmp_path / "rows.jsonl").write_text("".join(json.dumps(row) + "\n" for row in tiny.rows("copy", 300, 48)))
        recipe = {"base": {"model": str(base)}, "adapter": {"path": str(adapter)}}
        recipe["cohorts"] = {"copy": {"data": "rows.jsonl", "max_new_tokens": 3}}
        (tmp_path / "qlora.toml").write_text(tomlkit.dumps(recipe | tables))
        return open_lab(tmp_path / "qlora.toml")

    return make
