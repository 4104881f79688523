"""What one pytest process knows about the run."""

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
    """Taken before the recipe is read, so that an edit during the run cannot pass for what was judged."""
    fresh_since: float
    lab: "Lab | None" = None
    planned: dict[str, Planned] = field(default_factory=dict)
    problems: list[str] = field(default_factory=list)
    """Reasons to hold that were found during collection."""
    usage_error: str | None = None


STATE = pytest.StashKey[State]()


def is_xdist_worker(config: pytest.Config) -> bool:
    return hasattr(config, "workerinput")


def option(config: pytest.Config, name: str) -> Any:
    """Also before conftest.py is loaded, when pytest has parsed only the options that it knows by then."""
    return getattr(config.known_args_namespace, name, None) or config.getoption(name, None)


def is_gate(config: pytest.Config) -> bool:
    return bool(option(config, "qlora_gate")) or asks_for_a_gpu(config)


def asks_for_a_gpu(config: pytest.Config) -> bool:
    expression = option(config, "markexpr") or ""
    return re.search(r"\bgpu\b", re.sub(r"\bnot[\s(]+gpu\b", "", expression)) is not None


def only_lists(config: pytest.Config) -> bool:
    options = ("collectonly", "setuponly", "setupplan", "showfixtures", "show_fixtures_per_test")
    return any(option(config, name) for name in (*options, "help", "version", "markers", "cacheshow"))


def uncaptured(config: pytest.Config) -> AbstractContextManager[object]:
    manager = config.pluginmanager.get_plugin("capturemanager")
    return manager.global_and_fixture_disabled() if manager else nullcontext()


def overrides(config: pytest.Config) -> dict[str, dict[str, str]]:
    """The tables of the recipe that the command line replaces."""
    adapter = config.getoption("qlora_adapter")
    return {"adapter": {"path": str(config.invocation_params.dir / Path(adapter).expanduser())}} if adapter else {}
