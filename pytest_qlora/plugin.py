"""The pytest entry point. Every pytest run loads it, so it imports the rest only if it finds a recipe."""

import os
import re
from collections.abc import Generator, Sequence
from contextlib import suppress
from pathlib import Path

import pytest


def pytest_addoption(parser: pytest.Parser) -> None:
    group = parser.getgroup("qlora", "QLoRA contracts")
    group.addoption("--qlora-recipe", metavar="FILE", help="the recipe (default: the nearest qlora.toml)")
    group.addoption("--qlora-adapter", metavar="DIR", help="judge this adapter instead of the recipe's")
    group.addoption("--qlora-receipt", metavar="FILE", help="write the receipt here (default: qlora-out/receipt.json)")
    group.addoption("--qlora-gate", action="store_true", help="exit with 0 only if the decision is PROMOTE")
    group.addoption("--qlora-fresh", action="store_true", help="measure again, ignoring cached evidence")


@pytest.hookimpl(wrapper=True)
def pytest_load_initial_conftests(early_config: pytest.Config) -> Generator[None, None, None]:
    """Withdraw the last receipt and start tracking files before the project's conftest.py loads, since it may fail."""
    options, here = early_config.known_args_namespace, early_config.invocation_params.dir
    paths = options.file_or_dir or [str(early_config.rootpath / path) for path in early_config.getini("testpaths")]
    recipe = here / options.qlora_recipe if options.qlora_recipe else _nearest_recipe(early_config, paths)
    if recipe or options.qlora_gate:
        from pytest_qlora.harness.startup import early_startup

        with early_startup(early_config, recipe, has_contracts=_has_contracts(here, paths or ["."])):
            return (yield)
    return (yield)


def pytest_configure(config: pytest.Config) -> None:
    if recipe := _find_recipe(config):
        from pytest_qlora.harness.activation import activate

        activate(config, recipe)
    elif flags := [name for name in ("adapter", "receipt", "gate", "fresh") if config.getoption(f"qlora_{name}")]:
        raise pytest.UsageError(f"--qlora-{flags[0]} needs a recipe, and no qlora.toml was found; use --qlora-recipe")


@pytest.hookimpl(optionalhook=True, tryfirst=True)
def pytest_xdist_auto_num_workers(config: pytest.Config) -> int | None:
    """Make `-n auto` mean one worker per GPU in a run of contracts. xdist calls this before pytest_configure."""
    if "PYTEST_XDIST_AUTO_NUM_WORKERS" in os.environ or not _find_recipe(config):
        return None
    if not config.getoption("qlora_gate") and not _has_contracts(config.invocation_params.dir, config.args):
        return None
    from pytest_qlora.lab.gpus import visible_gpus

    # Measurements on a CPU take turns, so more workers would only wait.
    return len(visible_gpus()) or 1


def _has_contracts(here: Path, arguments: Sequence[str]) -> bool:
    """Guess before collection whether the paths being tested contain contracts, by searching their source."""
    paths = [here / argument.partition("::")[0] for argument in arguments]
    folders = filter(os.path.isdir, paths)
    for file in (*paths, *(file for path in folders for file in (*path.glob("*.py"), *path.glob("contracts/*.py")))):
        with suppress(OSError):
            if file.suffix == ".py" and re.search(rb"(?m)^(@|pytestmark).*mark\.contract\(", file.read_bytes()):
                return True
    return False


def _find_recipe(config: pytest.Config) -> Path | None:
    if not (given := config.getoption("qlora_recipe")):
        return _nearest_recipe(config, config.args)
    if not os.path.isfile(file := config.invocation_params.dir / given):
        raise pytest.UsageError(f"--qlora-recipe: no such file: {given}")
    return Path(file).resolve()


def _nearest_recipe(config: pytest.Config, arguments: Sequence[str]) -> Path | None:
    """Find the nearest qlora.toml at or above the paths being tested, without leaving the project."""
    here = config.invocation_params.dir
    for start in [*(Path(os.path.realpath(here / argument.partition("::")[0])) for argument in arguments), here]:
        for folder in (start, *start.parents):
            if os.path.isfile(folder / "qlora.toml"):
                return folder / "qlora.toml"
            if folder == (config.rootpath if config.inipath else here):
                break
    return None
