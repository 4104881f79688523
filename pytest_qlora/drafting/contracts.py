"""Which contracts a project gets, and its `[gate]`."""

import ast
import json
import textwrap
import tomllib
from collections.abc import Collection, Iterator, Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import jinja2
import tomlkit

from pytest_qlora.core.errors import BadInput
from pytest_qlora.drafting.adapter import set_adapter
from pytest_qlora.drafting.draft import Draft, seen_from
from pytest_qlora.drafting.files import IGNORED, RECIPE, template_files
from pytest_qlora.drafting.task import ADD_THE_TASK, TASK
from pytest_qlora.subjects.needs import tables_read_by

FLOOR, BASELINES = "task-floor", "baselines"
_OWN_TABLES = {"judge": "judge", "review": "review", "quantized_base": "lora"}
"""By fixture, beyond those that it cannot run without. A training's memory must not reject a finished adapter."""
_MARKER = "@pytest.mark.contract("
_READ_THE_COHORTS = """
COHORTS = read_recipe(Path(__file__).parents[1] / "qlora.toml").get("cohorts", {})
"""
_WAIT_FOR_THE_TASK = f"""\
NO_TASK = (
{chr(10).join(f"    {part!r}" for part in textwrap.wrap(ADD_THE_TASK, 100, drop_whitespace=False))}
)
pytestmark = pytest.mark.skipif("{TASK}" not in COHORTS, reason=NO_TASK)
"""


@dataclass(frozen=True)
class Limits:
    """The options from which the two contracts are written that have no default."""

    at_least: float | None = None
    each_class_at_least: float | None = None
    each_field_at_least: float | None = None
    against: Sequence[str] = ()
    few_shot: int | None = None

    def options(self) -> dict[str, bool]:
        """Whether each is given, by its flag."""
        return {name.replace("_", "-"): value not in (None, ()) for name, value in asdict(self).items()}


@dataclass(frozen=True)
class Contract:
    source: str
    tables: frozenset[str]
    """Those of the recipe that it reads. "adapter" stands for a candidate, given or trained."""


def file_of(contract: str) -> str:
    return f"contracts/test_{contract.replace('-', '_')}.py"


def order() -> list[str]:
    """Every contract, as the example runs them."""
    names: list[str] = tomllib.loads(template_files(RECIPE)[RECIPE].decode())["gate"]["require"]
    following = {"task-gain": (FLOOR, BASELINES), "habits": ("judge", "human-review")}
    return [each for name in names for each in (name, *following.get(name, ()))]


def contracts_for(folder: Path, limits: Limits, *, has_task: bool) -> dict[str, Contract]:
    """The shipped contracts, and those that `limits` ask for, as they are written into a project in `folder`."""
    sources = [content.decode() for name, content in template_files("contracts").items() if name.endswith(".py")]
    floors = {name: floor for name, floor in asdict(limits).items() if name.endswith("at_least") and floor is not None}
    for name, floor in floors.items():
        if not 0 < floor < 1:
            raise BadInput(
                f"--{name.replace('_', '-')} is a share of the rows, above 0 and below 1, such as 0.85; not {floor:g}"
            )
    sources += [_written(FLOOR, floors=floors)] if floors else []
    if limits.against or limits.few_shot is not None:
        against = [_baseline(folder, name) for name in dict.fromkeys(limits.against)]
        sources.append(
            _written(BASELINES, against=against and json.dumps(against, ensure_ascii=False), few_shot=limits.few_shot)
        )
    found = {}
    for source in sources:
        tests = list(_contracts(ast.parse(source)))
        fixtures = [fixture for _, used in tests for fixture in used]
        tables = {*tables_read_by(fixtures), *(_OWN_TABLES[name] for name in fixtures if name in _OWN_TABLES)}
        found[tests[0][0]] = Contract(_fitted(source, has_task=has_task), frozenset(tables))
    return {name: found[name] for name in order() if name in found}


def _written(contract: str, **values: Any) -> str:
    template = Path(__file__).with_name("templates") / f"{Path(file_of(contract)).name}.jinja"
    return (
        jinja2.Environment(trim_blocks=True, keep_trailing_newline=True)
        .from_string(template.read_text("utf-8"))
        .render(values)
    )


def _baseline(folder: Path, name: str) -> str:
    if name == "promoted":
        return name
    path = seen_from(folder, set_adapter(Draft(folder), Path(name)))
    return f"./{path}" if path in ("promoted", "few-shot") else path


def _choose(
    draft: Draft, tables: Collection[str], limits: Limits, *, has_task: bool, single_purpose: bool
) -> list[str]:
    """Writes the contracts that have something to judge, and returns their names."""
    to_come = () if "adapter" in tables else ("adapter", "lora", "data")
    contracts = contracts_for(draft.folder, limits, has_task=has_task)
    chosen = [name for name, contract in contracts.items() if contract.tables <= {*tables, *to_come}]
    draft.files |= {file_of(name): contracts[name].source.encode() for name in chosen}
    if FLOOR not in chosen:
        draft.notes.append(
            f"No floor is set, so any clear gain over the base will do. `qlora add {FLOOR} --at-least X` sets one."
        )
    if single_purpose:
        draft.notes.append("Single-purpose: a loss of general behaviour is shown, and does not block.")
    training = "those on the training, " * any("lora" in contracts[name].tables for name in contracts.keys() - chosen)
    draft.notes.append(
        f"Left out, with nothing to judge: {training}judge and human-review. `qlora add NAME` adds a contract."
    )
    return chosen


def set_contracts(draft: Draft, limits: Limits, *, single_purpose: bool) -> None:
    tables = [name for name, table in draft.tables.items() if table is not None]
    chosen = _choose(draft, tables, limits, has_task=TASK in draft.tables["cohorts"], single_purpose=single_purpose)
    draft.tables["gate"] = ({"single_purpose": True} if single_purpose else {}) | {"require": chosen}


def example_project(folder: Path, limits: Limits, *, single_purpose: bool) -> Draft:
    draft = Draft(folder, files=template_files(RECIPE, "conftest.py", "fixtures", "training") | IGNORED)
    recipe: Any = tomlkit.parse(draft.files[RECIPE].decode())
    chosen = _choose(draft, recipe, limits, has_task=True, single_purpose=single_purpose)
    recipe["gate"]["require"] = tomlkit.item(chosen).multiline(True)
    del recipe["gate"]["waive"]
    if single_purpose:
        recipe["gate"]["single_purpose"] = True
    draft.files[RECIPE] = tomlkit.dumps(recipe).encode()
    return draft


def _contracts(tree: ast.Module) -> Iterator[tuple[str, list[str]]]:
    for function in (node for node in tree.body if isinstance(node, ast.FunctionDef)):
        for marker in function.decorator_list:
            match marker:
                case ast.Call(func=ast.Attribute(attr="contract"), args=[ast.Constant(value=str(name))]):
                    yield name, [argument.arg for argument in function.args.args]


def _fitted(source: str, *, has_task: bool) -> str:
    """Without a task, a contract that names it waits until the recipe has one."""
    if has_task or not any(form in source for form in (f'cohorts["{TASK}"]', f'on="{TASK}"')):
        return source
    source = source.replace("import pytest\n", "from pathlib import Path\n\nimport pytest\n", 1)
    source = source.replace("checks, faults\n", "checks, faults, read_recipe\n", 1)
    return source.replace(f"\n\n{_MARKER}", f"{_READ_THE_COHORTS}{_WAIT_FOR_THE_TASK}\n\n{_MARKER}", 1)
