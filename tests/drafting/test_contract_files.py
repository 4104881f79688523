"""The contract files, their templates and the subjects' declarations must agree with each other."""

import ast
import inspect
import re
import subprocess
import sys

import pytest

from pytest_qlora.core.recipe import Recipe
from pytest_qlora.drafting.contracts import OPTIONS_OF, Limits, contract_names, contract_source, file_of
from pytest_qlora.harness.activation import fixture_modules
from pytest_qlora.subjects.declarations import contract_named, declared_contracts, declared_fixtures
from tests.support.project import REPOSITORY

ALL_LIMITS = Limits(0.8, 0.5, 0.5, ("promoted",), 3)
IN_THE_EXAMPLE = [name for name in contract_names() if name not in OPTIONS_OF]


def fixtures_in(module):
    return set(re.findall(r"@pytest.fixture.*\ndef (\w+)", inspect.getsource(module)))


def source_of(name, *, has_task=True):
    return contract_source(name, REPOSITORY, ALL_LIMITS, has_task=has_task).decode()


def test_every_contract_file_is_declared_by_a_subject():
    files = {f"contracts/{file.name}" for file in (REPOSITORY / "contracts").glob("*.py")}
    assert files == {file_of(name) for name in declared_contracts() if name not in OPTIONS_OF}


@pytest.mark.parametrize("name", IN_THE_EXAMPLE)
def test_a_template_renders_the_examples_file(name):
    assert source_of(name) == (REPOSITORY / file_of(name)).read_text(), "edit the file and its template together"


@pytest.mark.parametrize("name", IN_THE_EXAMPLE)
def test_a_contract_that_reads_the_task_skips_until_there_is_one(name):
    reads_the_task = re.search(r'\["task"\]|="task"', source_of(name)) is not None
    assert ("reason=NO_TASK" in source_of(name, has_task=False)) == reads_the_task, "see test_task_gain.py.jinja"


@pytest.mark.parametrize("name", contract_names())
def test_a_contract_declares_the_fixtures_and_table_that_its_file_uses(name):
    source, contract = source_of(name), contract_named(name)
    arguments = {node.arg for node in ast.walk(ast.parse(source)) if isinstance(node, ast.arg)}
    assert arguments & set().union(*map(fixtures_in, fixture_modules())) == set(contract.fixtures)
    needs = f', needs="{contract.optional_table.name}"' if contract.optional_table else ""
    assert set(re.findall(r"mark\.contract\((.*)\)", source)) == {f'"{name}"{needs}'}


def test_declarations_name_real_fixtures_and_tables():
    for module in fixture_modules():
        assert getattr(sys.modules[module.__package__], "FIXTURES", {}).keys() <= fixtures_in(module)
    tables = {table for fixture in declared_fixtures().values() for table in fixture.tables}
    tables |= {table for contract in declared_contracts().values() for table in contract.also_needs}
    assert tables <= Recipe.model_fields.keys()


def test_contracts_outside_the_example_run_where_they_declare():
    names = contract_names()
    expected = ["task-gain", "task-floor", "baselines", "regression", "habits", "judge", "human-review", "clean-load"]
    assert [name for name in names if name in expected] == expected
    assert len(names) == len(set(names))


def test_reading_the_declarations_loads_nothing_heavy():
    script = "import sys, pytest_qlora.subjects.declarations as d; d.declared_fixtures(); print(*sys.modules)"
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=True, cwd=REPOSITORY)
    assert not set(done.stdout.split()) & {"pytest", "torch", "numpy", "scipy", "pydantic"}
