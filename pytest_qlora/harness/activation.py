"""Switching the harness on for a run that has a recipe."""

import importlib
import pkgutil
import time
from pathlib import Path

import pytest

from pytest_qlora.core import limits
from pytest_qlora.core.errors import QloraError, boundary
from pytest_qlora.core.files import file_digest
from pytest_qlora.core.text import printable
from pytest_qlora.harness import collection, engine_keeping, fixtures, forecasting, hosts, outcomes
from pytest_qlora.harness.recorder import Recorder
from pytest_qlora.harness.state import STATE, State, is_xdist_worker

_MARKERS = (
    "contract(name, needs=None): this test is a contract of the promotion gate; without the table it needs, HOLD",
    "control(fault, violates): run the contract again on a planted fault, which must violate it in the named way",
    "gpu: added to every contract where CUDA is available; `-m gpu` is the gate",
)


def activate(config: pytest.Config, recipe_file: Path) -> None:
    for marker in _MARKERS:
        config.addinivalue_line("markers", marker)
    from_controller = getattr(config, "workerinput", {})
    fresh_since = from_controller.get("qlora_started", time.time()) if config.getoption("qlora_fresh") else 0
    try:
        with boundary():
            limits.refuse_larger(recipe_file, limits.TYPED)
            config.stash[STATE] = State(recipe_file, file_digest(recipe_file), fresh_since)
    except QloraError as error:
        raise pytest.UsageError(printable(str(error))) from None
    modules = [
        importlib.import_module(f"{fixtures.__name__}.{m.name}") for m in pkgutil.iter_modules(fixtures.__path__)
    ]
    for plugin in (collection, outcomes, engine_keeping, forecasting, fixtures, *modules):
        config.pluginmanager.register(plugin, plugin.__name__)
    if is_xdist_worker(config):
        config.pluginmanager.register(hosts.Worker(config, from_controller), "qlora-worker")
    else:
        config.pluginmanager.register(hosts.Controller(config), "qlora-controller")
        config.pluginmanager.register(Recorder(config), "qlora-recorder")
