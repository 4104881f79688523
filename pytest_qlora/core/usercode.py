"""Users' functions, named as `path.py:function`, and the `Setup` that a trainer is built from."""

import ast
import importlib.util
import sys
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from pytest_qlora.core import limits
from pytest_qlora.core.errors import BadInput
from pytest_qlora.core.files import file_digest, json_digest
from pytest_qlora.core.text import nearest


@dataclass(frozen=True)
class Setup:
    """The one argument of a `[trainer] build` function, which returns a `transformers.Trainer`."""

    model: Any
    """The base, loaded and quantized, with no adapter yet. Random generators are already seeded."""
    tokenizer: Any
    lora: Any
    """A `peft.LoraConfig`."""
    training: dict[str, Any]
    """Arguments for `trl.SFTConfig`. Pass them all on, since probes set the steps, order and output folder here."""
    train_dataset: Any
    """A `datasets.Dataset` of `input_ids` and `labels`, not yet cut to `max_length`."""
    eval_dataset: Any
    """The validation rows in the same form, or None."""


def locate(reference: str, root: Path) -> tuple[Path, str]:
    """Split `path.py:function` into the file and the name, and check that both exist without running the file."""
    file, _, name = reference.rpartition(":")
    if not file.endswith(".py") or not name.isidentifier():
        raise BadInput(f'"{reference}" is not of the form "path.py:function"')
    path = root / file
    if not path.is_file():
        raise BadInput(f"no such file: {file}")
    try:
        nodes = list(ast.walk(ast.parse(limits.read_bytes(path, limits.TYPED))))
    except SyntaxError as error:
        raise BadInput(f"{file}, line {error.lineno}: {error.msg}") from None
    except (RecursionError, MemoryError):  # Python's parser raises either of these for code that is nested too deeply.
        raise BadInput(f"{file} is nested too deeply for Python") from None
    names = {node.name for node in nodes if isinstance(node, ast.FunctionDef | ast.ClassDef)}
    names |= {node.asname or node.name for node in nodes if isinstance(node, ast.alias)}
    names |= {node.id for node in nodes if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store)}
    if name not in names and "*" not in names:
        raise BadInput(f'{file} defines no "{name}"{nearest(name, names)}')
    return path, name


def load_function(reference: str, root: Path) -> Callable[..., Any]:
    """Run the file and return the function. The file's folder and the project's are made importable first."""
    path, name = locate(reference, root)
    sys.path.extend(folder for folder in (str(path.parent), str(root)) if folder not in sys.path)
    spec = importlib.util.spec_from_file_location(f"qlora_user_{file_digest(path)[:16]}", path)
    assert spec is not None
    module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    # The source is compiled here because a .pyc can be stale: Python checks only the size and whole seconds.
    exec(compile(path.read_bytes(), path, "exec"), module.__dict__)
    function: Callable[..., Any] = getattr(module, name)
    return function


def code_digest(reference: str, root: Path) -> str:
    """Return a digest of the function's file and of every project file that it imports, directly or not."""
    path, name = locate(reference, root)
    digests = {file: file_digest(file) for file in _source_files(path, root)}
    return json_digest([name, digests[path], sorted(digests.values())])


def names_used(reference: str, root: Path) -> set[str]:
    """Return the packages and names that the function's project files import, and their attributes as ".name"."""
    names: set[str] = set()
    for node in (node for file in _source_files(locate(reference, root)[0], root) for node in _nodes(file)):
        if isinstance(node, ast.alias):
            names.add(node.name.partition(".")[0])
        elif isinstance(node, ast.ImportFrom):
            names.add((node.module or "").partition(".")[0])
        elif isinstance(node, ast.Attribute):
            names.add(f".{node.attr}")
    return names


def builds_dpo(reference: str, root: Path) -> bool:
    """Whether a trainer's code uses TRL's DPO classes, whose arguments are not those of SFTConfig."""
    return any(name.lstrip(".") in ("DPOTrainer", "DPOConfig") for name in names_used(reference, root))


def _source_files(path: Path, root: Path) -> set[Path]:
    """Return `path` and every project file that it imports, directly or not."""
    files: set[Path] = set()
    pending = [path]
    while pending:
        if (file := pending.pop()) not in files:
            files.add(file)
            pending.extend(_imported_files(file, (path.parent, root)))
    return files


def _nodes(file: Path) -> list[ast.AST]:
    try:
        return list(ast.walk(ast.parse(file.read_bytes())))
    except SyntaxError:
        return []


def _imported_files(file: Path, folders: tuple[Path, ...]) -> Iterator[Path]:
    for node in _nodes(file):
        if isinstance(node, ast.Import):
            names, starts = [alias.name for alias in node.names], folders
        elif isinstance(node, ast.ImportFrom):
            names = [f"{node.module or ''}.{alias.name}".strip(".") for alias in node.names]
            starts = (file.parents[node.level - 1],) if node.level else folders
        else:
            continue
        for parts in (name.split(".") for name in names):
            if parts[0] == "pytest_qlora":  # Upgrading the plugin must not retrain a candidate.
                continue
            for stem in (start.joinpath(*parts[: depth + 1]) for start in starts for depth in range(len(parts))):
                yield from (found for found in (stem.with_suffix(".py"), stem / "__init__.py") if found.is_file())
