"""Turns the arguments of `qlora plan` into a planner."""

import copy
import re
import tomllib
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from pytest_qlora.core.errors import BadInput
from pytest_qlora.core.paths import RECIPE_FILE, template_folder
from pytest_qlora.core.recipe import parse_recipe, read_tables
from pytest_qlora.core.text import excerpt
from pytest_qlora.lab.lab import Lab, workers_for
from pytest_qlora.lab.workers import cache_folder
from pytest_qlora.subjects.plan.measure import Planner, default_target, named_target

DEFAULTS: dict[str, Any] = {
    "quantization": {"load_in_4bit": True, "bnb_4bit_quant_type": "nf4", "bnb_4bit_use_double_quant": True},
    "lora": {"r": 16, "lora_alpha": 32, "target_modules": "all-linear"},
    "training": {"per_device_train_batch_size": 1, "gradient_accumulation_steps": 8, "max_length": 2048},
}
"""The recipe that `qlora plan MODEL` uses when no recipe file is given."""
DEFAULTS_NOTE = "Defaults, which --set changes: NF4, rank 16 on all linear layers, checkpointing."

_MAX_TOKENS = 1 << 24


def open_planner(
    model: str | None,
    file: Path | None,
    gpu: str | None,
    lengths: str | None,
    assignments: Sequence[str],
    trainer: str | None = None,
) -> Planner:
    """Build the recipe that the arguments describe, and return its planner.

    With only `model`, the recipe is DEFAULTS. With both `model` and `file`, the model replaces that recipe's base.
    """
    rows = _parse_lengths(lengths) if lengths is not None else None
    if model is None and file is None:
        if not RECIPE_FILE.is_file():
            raise BadInput("there is no qlora.toml here; name a model (`qlora plan MODEL`) or a recipe (--recipe FILE)")
        file = RECIPE_FILE
    tables = read_tables(file) if file else copy.deepcopy(DEFAULTS)
    if rows and not file:
        tables["training"]["max_length"] = max(rows)
    if model is not None:
        folder = Path(model).parent if Path(model).name == "config.json" else Path(model)
        _table(tables, "base")["model"] = str(folder.absolute()) if file and folder.is_dir() else str(folder)
        tables["base"].pop("revision", None)
    if gpu is not None:
        _table(tables, "target").pop("capacity", None)
        tables["target"]["gpu"] = gpu
    if trainer is not None:
        _table(tables, "trainer")["build"] = f"{template_folder() / 'training' / trainer}.py:build_trainer"
    for assignment in assignments:
        _assign(tables, assignment)
    if not file and not any(tables.get("quantization", {}).get(key) for key in ("load_in_4bit", "load_in_8bit")):
        tables.pop("quantization", None)
    recipe = parse_recipe(tables, file or Path("the plan"))
    workers = workers_for(recipe)
    if not file:
        workers.cache = cache_folder(None)
    return Planner(
        Lab(recipe, workers), named_target(recipe) or default_target(), rows, tables.get("target", {}).get("gpu")
    )


def _parse_lengths(text: str) -> list[int]:
    words = [word.strip() for word in text.split(",")]
    for word in words:
        if not re.fullmatch("[0-9]{1,8}", word) or int(word) < 2:
            raise BadInput(f"--lengths: {excerpt(word)} is not a token count of 2 or more; write them as 512,2048,130")
    if sum(map(int, words)) > _MAX_TOKENS:
        raise BadInput(f"--lengths: at most {_MAX_TOKENS:,} tokens in all can be traced; put the rows under [data]")
    return [int(word) for word in words]


def _assign(tables: dict[str, Any], assignment: str) -> None:
    """Apply one `--set TABLE.KEY=VALUE` to the recipe's tables.

    The value is read as TOML if possible, and as text otherwise. `TABLE.KEY=` removes the key, and `TABLE=` the table.
    """
    path, equals, text = assignment.partition("=")
    *names, key = path.strip().split(".")
    if not equals or not key or (text and not names):
        raise BadInput(f"--set: {excerpt(assignment)} is not of the form TABLE.KEY=VALUE")
    for name in names:
        tables = _table(tables, name)
    if not text:
        tables.pop(key, None)
        return
    try:
        tables[key] = tomllib.loads(f"value = {text.lower() if text in ('True', 'False') else text}")["value"]
    except tomllib.TOMLDecodeError:
        tables[key] = text


def _table(tables: dict[str, Any], name: str) -> dict[str, Any]:
    table = tables.setdefault(name, {})
    if not isinstance(table, dict):
        raise BadInput(f"{name} is not a table")
    return table
