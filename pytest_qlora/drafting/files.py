"""Producing the files of a new project, and writing them without overwriting any."""

import importlib.metadata
import json
import os
import textwrap
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import tomlkit

from pytest_qlora.core.errors import BadInput, explain
from pytest_qlora.core.files import write_new
from pytest_qlora.core.limits import parse_toml
from pytest_qlora.core.paths import RECIPE_FILE, template_folder
from pytest_qlora.core.recipe import Recipe, parse_recipe, read_tables
from pytest_qlora.core.recipe.tables import PATH_KEY
from pytest_qlora.core.text import excerpt, printable, some_of
from pytest_qlora.drafting.draft import Draft, Files
from pytest_qlora.gate.comparison import flattened

_CLASS_OF_TABLE = {
    "quantization": "transformers.BitsAndBytesConfig",
    "lora": "peft.LoraConfig",
    "training": "trl.SFTConfig",
}
_WIDTH = 118


def recipe_text(draft: Draft, offered: Mapping[str, Any]) -> str:
    """Validate the draft's tables and return the text of `qlora.toml`. Cohorts in `offered` are commented out."""
    tables = {name: draft.tables[name] for name in Recipe.model_fields if draft.tables.get(name) is not None}
    parse_recipe(tables, draft.folder / RECIPE)
    parts = [_comment(f"To do: {step}") for step in draft.to_do]
    for name, table in tables.items():
        if name == "gate":
            table = table | {"require": tomlkit.item(table["require"]).multiline(True)}
        text = tomlkit.dumps({name: table})
        parts.append(text.replace("]\n", f"]  # {_CLASS_OF_TABLE[name]}\n", 1) if name in _CLASS_OF_TABLE else text)
        if name == "cohorts" and offered:
            lead = "More starter cohorts. Uncomment one to have the regression contract protect it."
            parts.append(_comment(lead) + _comment(tomlkit.dumps({"cohorts": offered})))
    if draft.left_behind:
        parts.append(
            _comment(
                "\n".join(["These keys of the trainer's config were not carried over:", *left_behind_lines(draft)])
            )
        )
    return "\n".join(parts)


def left_behind_lines(draft: Draft) -> list[str]:
    """List the keys that were not carried over, one line per reason. Values are omitted, as one may be a secret."""
    reasons = dict.fromkeys(draft.left_behind.values())
    return [
        f"  {', '.join(k for k, why in draft.left_behind.items() if why == reason)}: {reason}" for reason in reasons
    ]


def _comment(text: str) -> str:
    lines = [
        part
        for line in printable(text).splitlines()
        for part in textwrap.wrap(line, _WIDTH, subsequent_indent="    ", break_on_hyphens=False) or [""]
    ]
    return "".join(f"# {line}".rstrip() + "\n" for line in lines)


RECIPE = RECIPE_FILE.name
TEMPLATES = Path(__file__).with_name("templates")
GITIGNORE = {".gitignore": b".qlora_cache/\nqlora-out/\n__pycache__/\n"}
_MAY_EXIST_ALREADY = {".gitignore", "conftest.py", "requirements.txt"}
"""If the user has their own version of one of these, it is kept and the rest of the project is still written."""


def example_files(*names: str) -> Files:
    """Return the contents of the named files and folders of the example project, by relative path."""
    root = template_folder()
    found = (path for name in names for path in [root / name, *sorted((root / name).rglob("*"))] if path.is_file())
    return {path.relative_to(root).as_posix(): path.read_bytes() for path in found if "__pycache__" not in path.parts}


def workflow_files() -> Files:
    """Return the GitHub workflow, and a `requirements.txt` that names this pytest-qlora's version or source."""
    installed = importlib.metadata.distribution("pytest-qlora")
    origin = json.loads(installed.read_text("direct_url.json") or "{}")
    requirement = f"pytest-qlora @ {origin['url']}" if origin else f"pytest-qlora=={installed.version}"
    if source := origin.get("vcs_info"):
        requirement = f"pytest-qlora @ {source['vcs']}+{origin['url']}@{source['commit_id']}"
    workflow = TEMPLATES / "workflow.yml"
    return {".github/workflows/qlora.yml": workflow.read_bytes(), "requirements.txt": f"{requirement}\n".encode()}


def outside_path_warnings(folder: Path, files: Files) -> list[str]:
    """Return a warning if the recipe names files outside `folder`, which a CI runner's checkout will not have."""
    try:
        tables = parse_toml(files[RECIPE].decode()) if RECIPE in files else read_tables(folder / RECIPE)
    except BadInput:  # The gate will report what is wrong with the recipe.
        return []
    root = folder.resolve()
    outside = [
        f"{key} = {excerpt(path)}"
        for key, path in flattened(tables).items()
        if PATH_KEY.fullmatch(key) and isinstance(path, str)
        if not Path(os.path.normpath(root / os.path.expanduser(path))).is_relative_to(root)
    ]
    fix = "move them into it, or have the workflow fetch them"
    return [f"Warning: a CI runner will lack files outside this folder: {some_of(outside, 6)}; {fix}."] * bool(outside)


def write_project(folder: Path, files: Mapping[str, bytes]) -> tuple[list[str], list[str]]:
    """Write every file that is missing, or none if one cannot be written or another file is in the way.

    Return the names that were written, and the names for which the user's own version was kept.
    """
    present = [name for name in files if os.path.lexists(folder / name)]
    kept = [name for name in present if not _has_content(folder / name, files[name])]
    if clashes := [name for name in kept if name not in _MAY_EXIST_ALREADY]:
        raise BadInput(
            f"nothing was written, because that would overwrite {some_of(clashes)}; "
            "name a new folder, as in `qlora init gate`"
        )
    new = [name for name in files if name not in present]
    try:
        write_new({folder / name: [files[name]] for name in new})
    except OSError as error:
        raise BadInput(f"nothing was written: {explain(error)}") from None
    return new, kept


def _has_content(path: Path, content: bytes) -> bool:
    try:
        return path.is_file() and path.stat().st_size == len(content) and path.read_bytes() == content
    except OSError:
        return False
