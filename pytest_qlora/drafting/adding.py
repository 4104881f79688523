"""Adding one contract to a project that exists."""

from pathlib import Path
from typing import Any

import tomlkit

from pytest_qlora.core.decoding import decode_text
from pytest_qlora.core.errors import BadInput
from pytest_qlora.core.files import write_atomically
from pytest_qlora.core.recipe import parse_recipe, read_tables
from pytest_qlora.core.text import nearest
from pytest_qlora.drafting.contracts import BASELINES, FLOOR, Limits, contracts_for, file_of, order
from pytest_qlora.drafting.files import write_project
from pytest_qlora.drafting.task import TASK

_OPTIONS = {FLOOR: ("at-least", "each-class-at-least", "each-field-at-least"), BASELINES: ("against", "few-shot")}
_NEXT = {
    "judge": 'The decision is HOLD until the recipe has a [judge] table, with model = "NAME" and url = "http://HOST/v1".',
    "review": "`qlora review` writes the sheet for the reviewers.",
}


def add_contract(recipe_file: Path, name: str, limits: Limits) -> list[str]:
    """Returns what to tell the user. The recipe keeps its comments, and a contract's file that is there is kept."""
    if name not in order():
        raise BadInput(f'there is no contract "{name}"' + (nearest(name, order()) or f"; use {', '.join(order())}"))
    given, own = [flag for flag, found in limits.options().items() if found], _OPTIONS.get(name, ())
    if idle := [f"--{flag}" for flag in given if flag not in own]:
        raise BadInput(f"{' and '.join(idle)} can have no effect on {name}")
    if own and not given:
        raise BadInput(f"{name} needs {' or '.join(f'--{flag}' for flag in own)}")
    tables = read_tables(recipe_file)
    recipe = parse_recipe(tables, recipe_file)
    if own and TASK not in recipe.cohorts:
        raise BadInput(f"{name} judges [cohorts.{TASK}], which {recipe_file} lacks")
    contract = contracts_for(recipe.root, limits, has_task=TASK in recipe.cohorts)[name]
    if missing := sorted(contract.tables - tables.keys() - {"adapter", *_NEXT}):
        raise BadInput(
            f"{name} reads {' and '.join(f'[{table}]' for table in missing)}; add that to {recipe_file} first"
        )
    file = file_of(name)
    there = (recipe.root / file).exists()
    if there and (own or name in recipe.gate.require):
        raise BadInput(f"{file} is there already; edit it, or delete it to have it written anew")

    document: Any = tomlkit.parse(decode_text(recipe_file.read_bytes()))
    gate = document.setdefault("gate", {})
    gate.get("waive", {}).pop(name, None)
    if name not in recipe.gate.require:
        later = order()[order().index(name) :]
        place = next((at for at, other in enumerate(recipe.gate.require) if other in later), len(recipe.gate.require))
        gate.setdefault("require", []).insert(place, name)
    if "review" in contract.tables:
        document.setdefault("review", tomlkit.table())
    write_project(recipe.root, {} if there else {file: contract.source.encode()})
    try:
        write_atomically(recipe_file.resolve(), tomlkit.dumps(document))
    except OSError:
        if not there:
            (recipe.root / file).unlink()
        raise
    done = f"{'Kept' if there else 'Wrote'} {file}, and {recipe_file} now requires {name}."
    return [done, *(_NEXT[table] for table in contract.tables - tables.keys() if table in _NEXT)]
