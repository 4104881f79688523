"""Reading a recipe, describing its problems, and generating its JSON Schema."""

import copy
import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any, get_args

from pydantic import BaseModel, ValidationError
from pydantic.json_schema import GenerateJsonSchema, JsonSchemaValue

from pytest_qlora.core import limits
from pytest_qlora.core.decoding import decode_text
from pytest_qlora.core.errors import BadInput, BadRecipe
from pytest_qlora.core.recipe.tables import Recipe
from pytest_qlora.core.text import nearest


def read_tables(file: Path) -> dict[str, Any]:
    """Read the file's TOML tables without validating them."""
    try:
        raw = limits.read_bytes(file, limits.TYPED)
        return limits.parse_toml(decode_text(raw))
    except OSError as error:
        raise BadInput(f"cannot read {file}: {error.strerror}") from None
    except UnicodeDecodeError as error:
        line = raw.count(b"\n", 0, error.start) + 1
        raise BadRecipe(file.name, [f"line {line} is not UTF-8; save the file as UTF-8"]) from None
    except ValueError as error:
        raise BadRecipe(file.name, [f"not valid TOML: {error}"]) from None


def parse_recipe(tables: Mapping[str, Any], file: Path) -> Recipe:
    """Validate the tables that we define. The library tables, and the files that a recipe names, are checked later."""
    recipe, problems = salvage_recipe(tables, file)
    if problems:
        raise BadRecipe(file.name, problems)
    return recipe


def salvage_recipe(tables: Mapping[str, Any], file: Path) -> tuple[Recipe, list[str]]:
    """Return the recipe without its invalid keys, and their problems, so that the caller can look for more problems."""
    kept = copy.deepcopy(dict(tables))
    problems: list[str] | None = None
    while True:
        try:
            return Recipe.model_validate(kept).at(file), problems or []
        except ValidationError as error:
            problems = problems or [_describe(found) for found in error.errors()]
            first = error.errors()[0]
            _drop(kept, first["loc"][:-1] if first["type"] == "missing" else first["loc"])
            kept.setdefault("base", {"model": "unknown"})


def schema_text() -> str:
    """Return the recipe's JSON Schema, as `qlora schema` prints it."""
    described = Recipe.model_json_schema(schema_generator=_ForToml) | {"title": "qlora.toml"}
    return json.dumps({"$schema": _ForToml.schema_dialect} | described, indent=2) + "\n"


def _drop(table: dict[Any, Any], location: tuple[int | str, ...]) -> None:
    if len(location) > 1 and isinstance(table[location[0]], dict):
        _drop(table[location[0]], location[1:])
    elif location:
        del table[location[0]]


def _describe(error: Mapping[str, Any]) -> str:
    location = [str(part) for part in error["loc"]]
    if error["type"] == "extra_forbidden":
        what = "table" if isinstance(error["input"], dict) else "key"
        cause = f"unknown {what}{nearest(location[-1], _keys_at(location[:-1]))}"
    elif error["type"] == "missing":
        cause = "missing"
    elif error["type"] == "value_error":
        cause = str(error["ctx"]["error"])
    elif error["type"] in {"model_type", "dict_type"}:
        cause = f"should be a table, not {error['input']!r}"
    else:
        cause = f"{error['msg'].removeprefix('Input ')}, not {error['input']!r}"
    return f"{'.'.join(location)}: {cause}"


def _keys_at(location: list[str]) -> list[str]:
    """List the valid keys of the table at this location."""
    table: type[BaseModel] = Recipe
    for name in location:
        if name in table.model_fields:  # Any other name was chosen by the user, such as a cohort's.
            kind = table.model_fields[name].annotation
            kinds = (kind, *get_args(kind))
            table = next((k for k in kinds if isinstance(k, type) and issubclass(k, BaseModel)), table)
    return list(table.model_fields)


class _ForToml(GenerateJsonSchema):
    """A schema generator that leaves out null, which TOML does not have."""

    def nullable_schema(self, schema: Any) -> JsonSchemaValue:
        return self.generate_inner(schema["schema"])

    def default_schema(self, schema: Any) -> JsonSchemaValue:
        described = super().default_schema(schema)
        if not isinstance(described.get("default"), str | int | float | list):
            described.pop("default", None)
        return described

    def field_title_should_be_set(self, schema: Any) -> bool:
        return False
