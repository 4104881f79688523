"""The example's contracts, fitted to another project, and its `[gate]`."""

import ast
import textwrap
import tomllib
from collections.abc import Iterator

from pytest_qlora.cli._init.cohorts import ADD_THE_TASK, TASK
from pytest_qlora.cli._init.draft import Draft
from pytest_qlora.cli._init.files import RECIPE, template_files
from pytest_qlora.core.needs import tables_read_by

_MARKER = "@pytest.mark.contract("
_READ_THE_COHORTS = """
COHORTS = tomllib.loads((Path(__file__).parents[1] / "qlora.toml").read_text("utf-8-sig")).get("cohorts", {})
"""
_WAIT_FOR_THE_TASK = f"""\
NO_TASK = (
{chr(10).join(f"    {part!r}" for part in textwrap.wrap(ADD_THE_TASK, 100, drop_whitespace=False))}
)
pytestmark = pytest.mark.skipif("{TASK}" not in COHORTS, reason=NO_TASK)
"""


def set_contracts(draft: Draft) -> None:
    """Copies every contract. With a finished adapter, those that read a table which the recipe lacks are waived."""
    example = tomllib.loads(template_files(RECIPE)[RECIPE].decode())["gate"]
    lacking: dict[str, set[str]] = {}
    for name, content in template_files("contracts").items():
        if not name.endswith(".py"):
            draft.files[name] = content
            continue
        draft.files[name] = _fitted(content.decode(), has_task=TASK in draft.tables["cohorts"]).encode()
        for contract, fixtures in _contracts(ast.parse(content)):
            tables = set(tables_read_by(fixtures))
            if "quantized_base" in fixtures:  # A training's memory must not reject a finished adapter.
                tables.add("lora")
            lacking.setdefault(contract, set()).update(tables - draft.tables.keys())

    waived = dict(example.get("waive", {}))
    for contract, tables in lacking.items() if "adapter" in draft.tables else ():
        if tables:
            missing = " or ".join(f"[{table}]" for table in sorted(tables))
            waived[contract] = f"the adapter was trained elsewhere, and the recipe has no {missing}"
    required = [name for name in dict.fromkeys([*example["require"], *lacking]) if name not in waived]
    draft.tables["gate"] = {"require": required} | ({"waive": waived} if waived else {})
    if waived:
        draft.notes.append(f"Waived, with the reason in qlora.toml: {', '.join(waived)}.")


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
    source = source.replace("import pytest\n", "import tomllib\nfrom pathlib import Path\n\nimport pytest\n", 1)
    return source.replace(f"\n\n{_MARKER}", f"{_READ_THE_COHORTS}{_WAIT_FOR_THE_TASK}\n\n{_MARKER}", 1)
