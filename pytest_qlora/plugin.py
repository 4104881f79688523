"""The entry point. Every pytest run on the machine loads it, so it loads the rest only where there is a recipe."""

import os
import re
from pathlib import Path

import pytest


def pytest_addoption(parser: pytest.Parser) -> None:
    group = parser.getgroup("qlora", "QLoRA contracts")
    group.addoption("--qlora-recipe", metavar="FILE", help="the recipe (default: the nearest qlora.toml)")
    group.addoption("--qlora-adapter", metavar="DIR", help="judge this adapter instead of the recipe's")
    group.addoption("--qlora-receipt", metavar="FILE", help="write the receipt here (default: qlora-out/receipt.json)")
    group.addoption("--qlora-gate", action="store_true", help="exit with 0 only if the decision is PROMOTE")
    group.addoption("--qlora-fresh", action="store_true", help="measure again, ignoring cached evidence")


def pytest_configure(config: pytest.Config) -> None:
    if recipe := _find_recipe(config):
        from pytest_qlora.harness.activation import activate

        activate(config, recipe)
    elif asked := [name for name in ("adapter", "receipt", "gate", "fresh") if config.getoption(f"qlora_{name}")]:
        raise pytest.UsageError(f"--qlora-{asked[0]} needs a recipe, and no qlora.toml was found; use --qlora-recipe")


@pytest.hookimpl(optionalhook=True, tryfirst=True)
def pytest_xdist_auto_num_workers(config: pytest.Config) -> int | None:
    """One worker for each GPU, in a run of contracts. xdist asks before pytest_configure."""
    if "PYTEST_XDIST_AUTO_NUM_WORKERS" in os.environ or not _find_recipe(config):
        return None
    paths = [config.invocation_params.dir / argument.partition("::")[0] for argument in config.args]
    files = [file for path in paths for file in (path, *path.glob("*.py"), *path.glob("contracts/*.py"))]
    marked = (
        re.search(rb"(?m)^(@|pytestmark).*mark\.contract\(", file.read_bytes()) for file in files if file.is_file()
    )
    if not config.getoption("qlora_gate") and not any(marked):
        return None
    from pytest_qlora.measure.gpus import visible_gpus

    # Measurements on a CPU take turns, so more workers would only wait.
    return len(visible_gpus()) or 1


def _find_recipe(config: pytest.Config) -> Path | None:
    """The nearest qlora.toml at or above the paths being tested, but not above the project."""
    here = config.invocation_params.dir
    if given := config.getoption("qlora_recipe"):
        if not (here / given).is_file():
            raise pytest.UsageError(f"--qlora-recipe: no such file: {given}")
        return Path(here / given).resolve()
    for start in [*((here / arg.partition("::")[0]).resolve() for arg in config.args), here]:
        for folder in (start, *start.parents):
            if (folder / "qlora.toml").is_file():
                return folder / "qlora.toml"
            if folder == (config.rootpath if config.inipath else here):
                break
    return None
