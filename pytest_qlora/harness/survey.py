"""Contracts that are written down but that pytest never collected: in another file, or lost to a decorator."""

import ast
from collections.abc import Collection, Iterator
from pathlib import Path


def uncollected(collected: Collection[tuple[Path, str, str]], patterns: list[str]) -> Iterator[str]:
    """`collected` holds (file, function, contract). Looks beside those files for more functions of those contracts."""
    contracts = {contract for _, _, contract in collected}
    folders = {file.parent for file, _, _ in collected}
    for file in sorted({file for folder in folders for pattern in patterns for file in folder.rglob(pattern)}):
        for function, contract in _written_contracts(file):
            if contract in contracts and (file, function, contract) not in collected:
                yield f"{contract}: {file.name}::{function} is part of this contract but was not collected"


def _written_contracts(file: Path) -> Iterator[tuple[str, str]]:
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
