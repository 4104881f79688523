"""The files of a new project, and writing them without replacing any."""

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

_PASSES_TO = {"quantization": "transformers.BitsAndBytesConfig", "lora": "peft.LoraConfig", "training": "trl.SFTConfig"}
_WIDTH = 118


def recipe_text(draft: Draft, offered: Mapping[str, Any]) -> str:
    """`offered` holds cohorts that are written as comments."""
    tables = {name: draft.tables[name] for name in Recipe.model_fields if draft.tables.get(name) is not None}
    parse_recipe(tables, draft.folder / RECIPE)
    parts = [_comment(f"To do: {step}") for step in draft.to_do]
    for name, table in tables.items():
        if name == "gate":
            table = table | {"require": tomlkit.item(table["require"]).multiline(True)}
        text = tomlkit.dumps({name: table})
        parts.append(text.replace("]\n", f"]  # {_PASSES_TO[name]}\n", 1) if name in _PASSES_TO else text)
        if name == "cohorts" and offered:
            lead = "More starter cohorts. Uncomment one, and the regression contract protects it."
            parts.append(_comment(lead) + _comment(tomlkit.dumps({"cohorts": offered})))
    if draft.left_behind:
        parts.append(_comment("\n".join(["Not carried over:", *left_behind_lines(draft)])))
    return "\n".join(parts)


def left_behind_lines(draft: Draft) -> list[str]:
    """Keys alone, grouped by reason: a value may be a token."""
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
IGNORED = {".gitignore": b".qlora_cache/\nqlora-out/\n__pycache__/\n"}
_OWN_WILL_DO = {".gitignore", "conftest.py", "requirements.txt"}


def example_files(*names: str) -> Files:
    """These files and folders of the example project."""
    root = template_folder()
    found = (path for name in names for path in [root / name, *sorted((root / name).rglob("*"))] if path.is_file())
    return {path.relative_to(root).as_posix(): path.read_bytes() for path in found if "__pycache__" not in path.parts}


def workflow_files() -> Files:
    """The workflow, and the requirement that it installs: this very version, from wherever it came from."""
    installed = importlib.metadata.distribution("pytest-qlora")
    origin = json.loads(installed.read_text("direct_url.json") or "{}")
    requirement = f"pytest-qlora @ {origin['url']}" if origin else f"pytest-qlora=={installed.version}"
    if source := origin.get("vcs_info"):
        requirement = f"pytest-qlora @ {source['vcs']}+{origin['url']}@{source['commit_id']}"
    workflow = TEMPLATES / "workflow.yml"
    return {".github/workflows/qlora.yml": workflow.read_bytes(), "requirements.txt": f"{requirement}\n".encode()}


def paths_outside(folder: Path, files: Files) -> list[str]:
    """A warning if the recipe names files that a runner's checkout of `folder` will not have."""
    try:
        tables = parse_toml(files[RECIPE].decode()) if RECIPE in files else read_tables(folder / RECIPE)
    except BadInput:  # The gate says what is wrong with it.
        return []
    root = folder.resolve()
    outside = [
        f"{key} = {excerpt(path)}"
        for key, path in flattened(tables).items()
        if PATH_KEY.fullmatch(key) and isinstance(path, str)
        if not Path(os.path.normpath(root / os.path.expanduser(path))).is_relative_to(root)
    ]
    fix = "move them in, or have the workflow fetch them"
    return [f"Warning: a runner will lack what lies outside this folder: {some_of(outside, 6)}; {fix}."] * bool(outside)


def write_project(folder: Path, files: Mapping[str, bytes]) -> tuple[list[str], list[str]]:
    """Writes all that is missing, or nothing. Returns the names written, and those of the user's own that were kept."""
    present = [name for name in files if os.path.lexists(folder / name)]
    kept = [name for name in present if not _holds(folder / name, files[name])]
    if clashes := [name for name in kept if name not in _OWN_WILL_DO]:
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


def _holds(path: Path, content: bytes) -> bool:
    try:
        return path.is_file() and path.stat().st_size == len(content) and path.read_bytes() == content
    except OSError:
        return False
