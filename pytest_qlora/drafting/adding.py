"""`qlora add`: adding one contract to an existing project."""

from pathlib import Path
from typing import Any

import tomlkit

from pytest_qlora.core.decoding import decode_text
from pytest_qlora.core.errors import BadInput
from pytest_qlora.core.files import write_atomically
from pytest_qlora.core.recipe import parse_recipe, read_tables
from pytest_qlora.core.text import nearest
from pytest_qlora.drafting.contracts import (
    OPTIONS_OF,
    Limits,
    contract_names,
    contract_source,
    file_of,
    tables_needed_by,
)
from pytest_qlora.drafting.files import write_project
from pytest_qlora.drafting.task import TASK
from pytest_qlora.subjects.declarations import contract_named


def add_contract(recipe_file: Path, name: str, limits: Limits) -> list[str]:
    """Write the contract's file and require it in the recipe. Return the lines to show the user.

    The recipe keeps its comments, and an existing contract file is never overwritten.
    """
    _check_options(name, limits)
    tables = read_tables(recipe_file)
    recipe = parse_recipe(tables, recipe_file)
    if name in OPTIONS_OF and TASK not in recipe.cohorts:
        raise BadInput(f"{name} judges [cohorts.{TASK}], but {recipe_file} has no such table")
    source = contract_source(name, recipe.root, limits, has_task=TASK in recipe.cohorts)
    if missing := sorted(tables_needed_by(name) - tables.keys()):
        raise BadInput(
            f"{name} reads {' and '.join(f'[{table}]' for table in missing)}; add that to {recipe_file} first"
        )
    file = file_of(name)
    exists = (recipe.root / file).exists()
    if exists and (name in OPTIONS_OF or name in recipe.gate.require):
        raise BadInput(f"{file} is there already; edit it, or delete it and run this command again")

    text = _recipe_requiring(name, recipe_file, recipe.gate.require)
    write_project(recipe.root, {} if exists else {file: source})
    try:
        write_atomically(recipe_file.resolve(), text)
    except OSError:
        if not exists:
            (recipe.root / file).unlink()
        raise
    lines = [f"{'Kept' if exists else 'Wrote'} {file}, and {recipe_file} now requires {name}."]
    if (optional := contract_named(name).optional_table) and optional.name not in tables:
        lines.append(optional.next_step)
    return lines


def _check_options(name: str, limits: Limits) -> None:
    """Raise BadInput unless the contract exists and was given the options that it takes."""
    if name not in (names := contract_names()):
        raise BadInput(f'there is no contract "{name}"' + (nearest(name, names) or f"; use {', '.join(names)}"))
    given, accepted = [option for option, is_given in limits.options().items() if is_given], OPTIONS_OF.get(name, ())
    if unused := [f"--{option}" for option in given if option not in accepted]:
        raise BadInput(f"{' and '.join(unused)} can have no effect on {name}")
    if accepted and not given:
        raise BadInput(f"{name} needs {' or '.join(f'--{option}' for option in accepted)}")


def _recipe_requiring(name: str, recipe_file: Path, required: list[str]) -> str:
    """Return the recipe's text with the contract removed from `waive`, and in `require` at its usual place."""
    document: Any = tomlkit.parse(decode_text(recipe_file.read_bytes()))
    gate = document.setdefault("gate", {})
    gate.get("waive", {}).pop(name, None)
    if name not in required:
        names = contract_names()
        later = names[names.index(name) :]
        place = next((index for index, other in enumerate(required) if other in later), len(required))
        gate.setdefault("require", []).insert(place, name)
    if (optional := contract_named(name).optional_table) and optional.may_be_empty:
        document.setdefault(optional.name, tomlkit.table())
    return tomlkit.dumps(document)
