"""What users' programs may rely on. `surface.txt` only ever grows."""

import dataclasses
import inspect
import re
from pathlib import Path

import typer

import pytest_qlora
from pytest_qlora import checks, faults, plugin, stats, training
from pytest_qlora.cli import build_app
from pytest_qlora.core.recipe import Recipe
from pytest_qlora.harness.activation import fixture_modules

LISTED = Path(__file__).with_name("surface.txt")


def exports():
    for module in (pytest_qlora, checks, faults, stats, training):
        for name in module.__all__:
            found, full = getattr(module, name), f"{module.__name__}.{name}"
            yield full
            if inspect.isfunction(found) or dataclasses.is_dataclass(found):
                yield from (f"{full}({parameter})" for parameter in inspect.signature(found).parameters)


def fixture_names():
    sources = "".join(map(inspect.getsource, fixture_modules()))
    return [f"fixture {name}" for name in re.findall(r"@pytest.fixture\ndef ([a-z]\w*)", sources)]


def flags():
    yield from (f"pytest {flag}" for flag in re.findall(r'addoption\("([\w-]+)"', inspect.getsource(plugin)))
    for name, command in typer.main.get_command(build_app()).commands.items():
        yield f"qlora {name}"
        options = (flag for option in command.params for flag in (*option.opts, *option.secondary_opts))
        yield from (f"qlora {name} {flag}" for flag in options if flag.startswith("-"))


def recipe_keys():
    schema = Recipe.model_json_schema()
    for name, table in {"Recipe": schema, **schema["$defs"]}.items():
        yield from (f"key {name.removesuffix('Table').lower()}.{key}" for key in table["properties"])


def surface():
    return {*exports(), *fixture_names(), *flags(), *recipe_keys()}


def test_nothing_that_was_released_has_gone():
    assert set(LISTED.read_text().splitlines()) - surface() == set()


def test_nothing_is_released_by_accident():
    assert surface() - set(LISTED.read_text().splitlines()) == set(), "if it is to be kept for good, list it"
