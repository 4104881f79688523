"""Registers the markers, hooks and fixtures of the harness, in a pytest run that has a recipe."""

import importlib
import time
from importlib.util import find_spec
from pathlib import Path
from types import ModuleType

import pytest

from pytest_qlora.core import limits
from pytest_qlora.core.errors import QloraError, boundary
from pytest_qlora.core.files import file_digest
from pytest_qlora.core.text import printable
from pytest_qlora.harness import collection, hosts, outcomes, scheduling
from pytest_qlora.harness.recorder import Recorder
from pytest_qlora.harness.state import STATE, State, is_xdist_worker
from pytest_qlora.subjects.declarations import declaring_packages

_MARKERS = (
    "contract(name, needs=None): this test is a contract of the promotion gate; "
    "the decision is HOLD if the recipe lacks the table that `needs` names",
    "control(fault, violates): run the contract again on a planted fault, where it must fail with that code",
    "gpu: added to every contract where CUDA is available; `-m gpu` runs the gate",
)


def fixture_modules() -> list[ModuleType]:
    """Import and return every `fixtures` module: those of the harness, of `comparing` and of the subjects."""
    names = [f"{package.__name__}.fixtures" for package in declaring_packages()]
    return [importlib.import_module(name) for name in names if find_spec(name)]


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
    for plugin in (collection, outcomes, scheduling, *fixture_modules()):
        config.pluginmanager.register(plugin, plugin.__name__)
    if is_xdist_worker(config):
        config.pluginmanager.register(hosts.Worker(config, from_controller), "qlora-worker")
    else:
        config.pluginmanager.register(hosts.Controller(config), "qlora-controller")
        config.pluginmanager.register(Recorder(config), "qlora-recorder")
