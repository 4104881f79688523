"""The state that one pytest process keeps about the run, and functions that read pytest's options."""

import re
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any

import pytest

from pytest_qlora.gate.decision import Planned

if TYPE_CHECKING:
    from pytest_qlora.lab.lab import Lab


@dataclass
class State:
    recipe_file: Path
    recipe_digest: str
    """Computed before the recipe is read, so that a recipe edited during the run is not taken for the judged one."""
    fresh_since: float
    """Cached evidence from before this time is ignored. It is 0 without --qlora-fresh."""
    lab: "Lab | None" = None
    planned: dict[str, Planned] = field(default_factory=dict)
    problems: list[str] = field(default_factory=list)
    """Problems of the run as a whole, such as a part of a contract that was not collected. Each prevents PROMOTE."""
    usage_error: str | None = None


STATE = pytest.StashKey[State]()


def is_xdist_worker(config: pytest.Config) -> bool:
    return hasattr(config, "workerinput")


def option(config: pytest.Config, name: str) -> Any:
    """Return an option's value. This also works before conftest.py is loaded, when parsing is not yet complete."""
    return getattr(config.known_args_namespace, name, None) or config.getoption(name, None)


def is_gate(config: pytest.Config) -> bool:
    """Whether the command line asks for the gate, with --qlora-gate or `-m gpu`."""
    return bool(option(config, "qlora_gate")) or selects_gpu_marker(config)


def selects_gpu_marker(config: pytest.Config) -> bool:
    expression = option(config, "markexpr") or ""
    return re.search(r"\bgpu\b", re.sub(r"\bnot[\s(]+gpu\b", "", expression)) is not None


def runs_no_tests(config: pytest.Config) -> bool:
    """Whether pytest was only asked for a listing, as with --collect-only or --help."""
    options = ("collectonly", "setuponly", "setupplan", "showfixtures", "show_fixtures_per_test")
    return any(option(config, name) for name in (*options, "help", "version", "markers", "cacheshow"))


def uncaptured(config: pytest.Config) -> AbstractContextManager[object]:
    manager = config.pluginmanager.get_plugin("capturemanager")
    return manager.global_and_fixture_disabled() if manager else nullcontext()


def recipe_overrides(config: pytest.Config) -> dict[str, dict[str, str]]:
    """Return the tables of the recipe that the command line replaces."""
    adapter = config.getoption("qlora_adapter")
    return {"adapter": {"path": str(config.invocation_params.dir / Path(adapter).expanduser())}} if adapter else {}
