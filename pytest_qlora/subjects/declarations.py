"""What each subject tells the framework about its fixtures and contracts.

A subject's `__init__.py` may define `FIXTURES` and `CONTRACTS`, two dicts by name. The harness and `qlora init` read
them through this module, so neither keeps a list of its own. A name that no subject declares, such as a user's own
fixture or contract, gets the defaults below.

Workers and commands import those `__init__.py` files too, so they must import nothing but this module.
"""

import importlib
import pkgutil
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from functools import cache
from types import ModuleType

from pytest_qlora import subjects

_OTHER_PACKAGES_WITH_FIXTURES = ("pytest_qlora.harness", "pytest_qlora.comparing")


@dataclass(frozen=True, kw_only=True)
class Fixture:
    """What a fixture needs from the recipe, and how the harness should schedule the tests that use it."""

    needs_candidate: bool = False
    """Whether it needs a candidate: the recipe's `[adapter]`, or else one trained from `[lora]` and `[data]`."""
    tables: tuple[str, ...] = ()
    """The other recipe tables that it cannot run without. A missing table is reported before anything is measured."""
    keeps_engine: bool = False
    """Whether the worker that generates answers should keep its model loaded for the tests that use this fixture."""
    starts_fresh_interpreter: bool = False
    """Whether it loads a model in a fresh interpreter. The lab then starts that interpreter early, to save waiting."""
    isolated: bool = True
    """False if it loads a model into pytest's own process instead of a worker. The receipt records that."""


@dataclass(frozen=True, kw_only=True)
class OptionalTable:
    """A recipe table that serves a single contract, which the user fills in after `qlora add`."""

    name: str
    next_step: str
    """What `qlora add` tells the user if the recipe has no such table."""
    may_be_empty: bool = False
    """Whether all its keys have defaults, so that `qlora add` can write the empty table itself."""


@dataclass(frozen=True, kw_only=True)
class Contract:
    """When `qlora init` writes a shipped contract, and how long the contract takes."""

    fixtures: tuple[str, ...] = ()
    """The fixtures that its tests ask for. It is written only into projects that have what these fixtures need."""
    also_needs: tuple[str, ...] = ()
    """Recipe tables that its fixtures can run without, but that a project must have for the contract to be written."""
    optional_table: OptionalTable | None = None
    runs_after: str | None = None
    """For a contract that the example's `[gate] require` does not list, the contract to run it after. Default: last."""
    seconds: float = 2
    """Roughly how long all its cases take in the example project on a CPU, for the estimate of the time left."""
    control_seconds: float = 1
    """Roughly how long all its controls take, measured in the same way."""


@cache
def declaring_packages() -> tuple[ModuleType, ...]:
    """Import and return every package that may have fixtures: the harness, `comparing` and each subject."""
    found = [f"{subjects.__name__}.{module.name}" for module in pkgutil.iter_modules(subjects.__path__) if module.ispkg]
    return tuple(map(importlib.import_module, (*_OTHER_PACKAGES_WITH_FIXTURES, *found)))


@cache
def declared_fixtures() -> Mapping[str, Fixture]:
    return {name: each for package in declaring_packages() for name, each in getattr(package, "FIXTURES", {}).items()}


@cache
def declared_contracts() -> Mapping[str, Contract]:
    return {name: each for package in declaring_packages() for name, each in getattr(package, "CONTRACTS", {}).items()}


def fixtures_named(names: Iterable[str]) -> list[Fixture]:
    """Return the declaration of each named fixture, or the defaults for a fixture that has none."""
    return [declared_fixtures().get(name, Fixture()) for name in names]


def contract_named(name: str) -> Contract:
    """Return the contract's declaration, or the defaults if it has none."""
    return declared_contracts().get(name, Contract())
