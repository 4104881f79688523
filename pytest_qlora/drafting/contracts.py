"""Choosing the contracts of a new project, and writing their files.

A contract's file is rendered from `templates/test_NAME.py.jinja` if that exists. Otherwise it is a copy of the example
project's `contracts/test_NAME.py`.
"""

import json
import tomllib
from collections.abc import Collection, Sequence
from dataclasses import asdict, dataclass
from pathlib import Path

import jinja2

from pytest_qlora.core.errors import BadInput
from pytest_qlora.drafting.adapter import set_adapter
from pytest_qlora.drafting.draft import Draft, path_in_recipe
from pytest_qlora.drafting.files import RECIPE, TEMPLATES, example_files
from pytest_qlora.drafting.task import TASK
from pytest_qlora.subjects.declarations import contract_named, declared_contracts, fixtures_named

FLOOR, BASELINES = "task-floor", "baselines"
OPTIONS_OF = {FLOOR: ("at-least", "each-class-at-least", "each-field-at-least"), BASELINES: ("against", "few-shot")}
"""The contracts that have no default limits. Each is written only if one of its command-line options is given."""


@dataclass(frozen=True)
class Limits:
    """The values of the command-line options in `OPTIONS_OF`."""

    at_least: float | None = None
    each_class_at_least: float | None = None
    each_field_at_least: float | None = None
    against: Sequence[str] = ()
    few_shot: int | None = None

    def options(self) -> dict[str, bool]:
        """Map each option's name, without the leading dashes, to whether it was given."""
        return {name.replace("_", "-"): value not in (None, ()) for name, value in asdict(self).items()}


def set_contracts(draft: Draft, limits: Limits, *, single_purpose: bool) -> None:
    """Add the contracts that suit the draft's tables, and the `[gate]` table that requires them."""
    tables = [name for name, table in draft.tables.items() if table is not None]
    has_task = TASK in draft.tables["cohorts"]
    chosen = add_contract_files(draft, tables, limits, has_task=has_task, single_purpose=single_purpose)
    draft.tables["gate"] = ({"single_purpose": True} if single_purpose else {}) | {"require": chosen}


def add_contract_files(
    draft: Draft, tables: Collection[str], limits: Limits, *, has_task: bool, single_purpose: bool
) -> list[str]:
    """Add the file of each contract that a recipe with these tables can run. Return their names in running order."""
    # A recipe without [adapter] trains its candidate, so it has [lora] and [data], or its user is told to add them.
    available = {*tables} if "adapter" in tables else {*tables, "lora", "data"}
    given = {option for option, is_given in limits.options().items() if is_given}
    offered = [name for name in contract_names() if name not in OPTIONS_OF or given & {*OPTIONS_OF[name]}]
    optional = {name: table.name for name in offered if (table := contract_named(name).optional_table)}
    not_set_up = [name for name, table in optional.items() if table not in available]
    chosen = [name for name in offered if tables_needed_by(name) <= available and name not in not_set_up]
    draft.files |= {file_of(name): contract_source(name, draft.folder, limits, has_task=has_task) for name in chosen}

    if FLOOR not in chosen:
        draft.notes.append(
            f"No floor is set, so any clear gain over the base passes. `qlora add {FLOOR} --at-least X` sets one."
        )
    if single_purpose:
        draft.notes.append("Single-purpose: a loss of general behaviour is shown, but does not block promotion.")
    lacks_training_contracts = any("lora" in tables_needed_by(name) for name in offered if name not in chosen)
    training = "the training contracts, " if lacks_training_contracts else ""
    draft.notes.append(
        f"Left out because the recipe gives them nothing to judge: {training}{' and '.join(not_set_up)}. "
        "`qlora add NAME` adds a contract."
    )
    return chosen


def contract_names() -> list[str]:
    """Return every shipped contract in running order: the example's `[gate] require`, with the others inserted."""
    names: list[str] = tomllib.loads(example_files(RECIPE)[RECIPE].decode())["gate"]["require"]

    def insert(name: str) -> None:
        if name in names:
            return
        if earlier := contract_named(name).runs_after:
            insert(earlier)
        names.insert(names.index(earlier) + 1 if earlier else len(names), name)

    for name in declared_contracts():
        insert(name)
    return names


def tables_needed_by(name: str) -> set[str]:
    """Return the recipe tables that a project must have for this contract, other than its optional table."""
    contract = contract_named(name)
    return {*contract.also_needs, *(table for fixture in fixtures_named(contract.fixtures) for table in fixture.tables)}


def file_of(contract: str) -> str:
    return f"contracts/test_{contract.replace('-', '_')}.py"


def contract_source(name: str, folder: Path, limits: Limits, *, has_task: bool) -> bytes:
    """Return the contents of the contract's file, for a project in `folder`."""
    file = file_of(name)
    template = f"{Path(file).name}.jinja"
    if not (TEMPLATES / template).is_file():
        return example_files(file)[file]
    baselines = [_baseline_name(folder, baseline) for baseline in dict.fromkeys(limits.against)]
    jinja = jinja2.Environment(
        loader=jinja2.FileSystemLoader(TEMPLATES),
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        keep_trailing_newline=True,
    )
    source = jinja.get_template(template).render(
        has_task=has_task,
        floors=_floors(limits),
        against=baselines and json.dumps(baselines, ensure_ascii=False),
        few_shot=limits.few_shot,
    )
    return source.encode()


def _floors(limits: Limits) -> dict[str, float]:
    """Return the floors that were given, as keyword arguments of `checks.reaches`."""
    floors = {name: floor for name, floor in asdict(limits).items() if name.endswith("at_least") and floor is not None}
    for name, floor in floors.items():
        if not 0 < floor < 1:
            raise BadInput(
                f"--{name.replace('_', '-')} is a share of the rows, above 0 and below 1, such as 0.85; not {floor:g}"
            )
    return floors


def _baseline_name(folder: Path, given: str) -> str:
    """Turn a value of `--against` into the argument of `against()` in a project in `folder`."""
    if given == "promoted":
        return given
    path = path_in_recipe(folder, set_adapter(Draft(folder), Path(given)))
    return f"./{path}" if path in ("promoted", "few-shot") else path  # A folder must not be mistaken for a keyword.
