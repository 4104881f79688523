"""Makes an item for each contract's candidate and for each control, and checks them against the recipe's `[gate]`."""

import ast
import os
from collections.abc import Collection, Generator, Iterator
from pathlib import Path
from typing import Any

import pytest

from pytest_qlora.core.errors import QloraError, boundary
from pytest_qlora.core.recipe import Recipe, read_tables, salvage_recipe
from pytest_qlora.core.text import count, nearest, printable
from pytest_qlora.harness.markers import (
    contract_name,
    controls_of,
    fixtures_of,
    is_control_of_another_case,
    marker_problems,
    plan_of,
)
from pytest_qlora.harness.startup import tracker_of
from pytest_qlora.harness.state import STATE, is_xdist_worker, recipe_overrides, selects_gpu_marker, uncaptured
from pytest_qlora.lab.gpus import installed_gpus
from pytest_qlora.lab.lab import Lab, workers_for
from pytest_qlora.lab.progress import ProgressLine
from pytest_qlora.subjects.validation import open_lab

_ALL_ITEMS = pytest.StashKey[list[pytest.Function]]()


def pytest_generate_tests(metafunc: pytest.Metafunc) -> None:
    if contract_name(metafunc.definition) is None:
        return
    names = ("planted", "_qlora_control")
    metafunc.fixturenames.extend(name for name in names if name not in metafunc.fixturenames)
    controls = [pytest.param(control.fault, control, id=control.id) for control in controls_of(metafunc.definition)]
    metafunc.parametrize(names, [pytest.param(None, None, id="candidate"), *controls])


@pytest.hookimpl(wrapper=True)
def pytest_pycollect_makeitem(collector: pytest.Collector) -> Generator[None, Any, Any]:
    """Record every item before node ids, --lf, -k or -m can deselect it, and drop controls of other cases."""
    made = yield
    if isinstance(made, list):
        made = [item for item in made if not is_control_of_another_case(item)]
    items = [item for item in (made if isinstance(made, list) else [made]) if isinstance(item, pytest.Function)]
    collector.config.stash.setdefault(_ALL_ITEMS, []).extend(items)
    return made


@pytest.hookimpl(wrapper=True)
def pytest_make_collect_report() -> Generator[None, pytest.CollectReport, pytest.CollectReport]:
    """Show a QloraError without a traceback. A contract file can raise one if it reads the recipe on import."""
    report = yield
    raised = getattr(getattr(report, "call", None), "excinfo", None)
    if raised and isinstance(raised.value, QloraError):
        report.longrepr = printable(str(raised.value))
    return report


@pytest.hookimpl(tryfirst=True)  # This adds the gpu marker, so it must run before -m selects items.
def pytest_collection_modifyitems(config: pytest.Config, items: list[pytest.Item]) -> None:
    if not any(item.get_closest_marker("contract") or item.get_closest_marker("control") for item in items):
        return
    try:
        with boundary():
            _prepare_contracts(config, items)
    except QloraError as error:
        config.stash[STATE].usage_error = message = printable(str(error))
        if not is_xdist_worker(config):
            raise pytest.UsageError(message) from None
        config.workeroutput["qlora_usage_error"] = message  # type: ignore[attr-defined]
        items.clear()


def _prepare_contracts(config: pytest.Config, items: list[pytest.Item]) -> None:
    """Validate the markers, open the lab, record which items must run, deselect waived ones and sort the rest."""
    state = config.stash[STATE]
    tracker_of(config, state.recipe_file.parent)
    made = [item for item in config.stash.get(_ALL_ITEMS, []) if contract_name(item)]
    progress = ProgressLine(lambda: uncaptured(config), rewrite=not is_xdist_worker(config))
    if selects_gpu_marker(config):
        _require_gpu(state.recipe_file, progress)
    if problems := [f"{item.nodeid.partition('[')[0]}: {found}" for item in items for found in marker_problems(item)]:
        raise _error_listing(problems)

    lab = state.lab = open_lab(
        state.recipe_file,
        recipe_overrides(config),
        needs=lambda recipe: dict(_needed_tables(recipe, items)),
        fresh_since=state.fresh_since,
        progress=progress,
    )
    gate = lab.recipe.gate
    named = [*gate.require, *gate.waive]
    if unlisted := sorted({name for item in items if (name := contract_name(item)) and name not in named}):
        raise _error_listing(
            [
                f'the contract "{name}" is in neither [gate] require nor [gate.waive]{nearest(name, named)}'
                for name in unlisted
            ]
        )

    required = [item for name in dict.fromkeys(gate.require) for item in made if contract_name(item) == name]
    state.planned = {item.nodeid: plan for item in required if (plan := plan_of(item))}
    collected = {(item.path, item.originalname, contract_name(item) or "") for item in required}
    state.problems = list(_uncollected_functions(collected, config.getini("python_files")))
    _note_contract_files(lab, required)
    if waived := [item for item in items if contract_name(item) in gate.waive]:
        items[:] = [item for item in items if item not in waived]
        config.hook.pytest_deselected(items=waived)
    # Follow the order of `[gate] require`, so that a bad recipe fails before its candidate has trained for hours.
    order = {name: index for index, name in enumerate(gate.require)}
    items.sort(key=lambda item: order.get(contract_name(item) or "", -1))
    if lab.machine.kind == "cuda":
        for item in items:
            if contract_name(item):
                item.add_marker(pytest.mark.gpu)


def _require_gpu(recipe_file: Path, progress: ProgressLine) -> None:
    recipe, _ = salvage_recipe(read_tables(recipe_file), recipe_file)
    if not installed_gpus() or workers_for(recipe, progress=progress).machine.kind != "cuda":
        raise QloraError("-m gpu needs a CUDA GPU, and torch finds no GPU here; --qlora-gate runs the gate on the CPU")


def _error_listing(problems: list[str]) -> QloraError:
    unique = list(dict.fromkeys(problems))
    return QloraError(f"the contracts have {count(len(unique), 'problem')}:" + "".join(f"\n  {p}" for p in unique))


def _needed_tables(recipe: Recipe, items: list[pytest.Item]) -> Iterator[tuple[str, str]]:
    """Yield each table of the recipe that a required contract needs, with a phrase that says what needs it."""
    for item in items:
        if (contract := contract_name(item)) in recipe.gate.require:
            for fixture in fixtures_of(item):
                if fixture.needs_candidate and recipe.adapter is None:
                    yield from ((table, "training a candidate (there is no [adapter])") for table in ("lora", "data"))
                yield from ((table, f'the contract "{contract}"') for table in fixture.tables)


def _note_contract_files(lab: Lab, items: list[pytest.Function]) -> None:
    """Record the digests of the contract files for the receipt, because the limits are written in those files."""
    for file in {item.path for item in items}:
        lab.note_input(os.path.relpath(file, lab.recipe.root))


def _uncollected_functions(collected: Collection[tuple[Path, str, str]], patterns: list[str]) -> Iterator[str]:
    """Yield a problem for each function that belongs to a collected contract but was not collected itself.

    `collected` holds (file, function, contract). The folders of those files are searched for test files that match
    `patterns`.
    """
    contracts = {contract for _, _, contract in collected}
    folders = {file.parent for file, _, _ in collected}
    for file in sorted({file for folder in folders for pattern in patterns for file in folder.rglob(pattern)}):
        for function, contract in _contracts_in_source(file):
            if contract in contracts and (file, function, contract) not in collected:
                yield f"{contract}: {file.name}::{function} is part of this contract but was not collected"


def _contracts_in_source(file: Path) -> Iterator[tuple[str, str]]:
    """Yield (function, contract) for each contract in the file, without importing it."""
    try:
        source = file.read_bytes()
        nodes = list(ast.walk(ast.parse(source))) if b"contract" in source else []
    except (OSError, SyntaxError):
        return
    module_wide = [
        name
        for node in nodes
        if isinstance(node, ast.Assign) and ast.unparse(node.targets[0]) == "pytestmark"
        for name in _contract_names(node)
    ]
    for node in nodes:
        if isinstance(node, ast.FunctionDef):
            own = [name for decorator in node.decorator_list for name in _contract_names(decorator)]
            yield from ((node.name, name) for name in own or module_wide * node.name.startswith("test"))


def _contract_names(tree: ast.AST) -> Iterator[str]:
    for node in ast.walk(tree):
        match node:
            case ast.Call(func=ast.Attribute(attr="contract"), args=[ast.Constant(value=str(name))]):
                yield name
