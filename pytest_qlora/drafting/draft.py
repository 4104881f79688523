"""The draft of a project, which is filled in step by step before any file is written."""

import os
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from pytest_qlora.core.errors import BadInput
from pytest_qlora.core.recipe.sources import Columns, RowSource
from pytest_qlora.core.text import nearest

Files = dict[str, bytes]


@dataclass
class Draft:
    """The recipe tables and files of a project in `folder`, with the remarks to show its user."""

    folder: Path
    tables: dict[str, Any] = field(default_factory=dict)
    files: Files = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)
    """Remarks on what was found and chosen."""
    assumed: list[str] = field(default_factory=list)
    """Assumptions that change the scores if they are wrong."""
    unpinned: str = ""
    """The reason why the base's commit could not be found, or "" if there is no such problem."""
    left_behind: dict[str, str] = field(default_factory=dict)
    """The keys of another tool's config that were not carried over to the recipe, each with the reason."""
    to_do: list[str] = field(default_factory=list)
    """Steps that the user must take before the decision can be PROMOTE, however good the adapter is."""


def path_in_recipe(folder: Path, path: Path) -> str:
    """Return `path` as a recipe in `folder` should write it.

    It is relative if it is inside `folder` or its parent, since the two are then likely to be moved together.
    """
    path = path.expanduser()
    # The last part is not resolved, since a link such as `latest` is meant to be followed again on every run.
    path = path.resolve() if path.name in ("", "..") else path.parent.resolve() / path.name
    relative = os.path.relpath(path, folder.resolve())
    return str(path) if relative.startswith("../../") else relative


def row_source(columns: Mapping[str, str], system: str | None, encoding: str | None) -> RowSource:
    """Build a RowSource from `--column`, `--system` and `--encoding`. Errors name the option at fault."""
    for part, place in columns.items():
        if part not in Columns.model_fields or not place:
            given, hint = (f"{part}={place}", nearest(part, Columns.model_fields)) if place else (part, "")
            raise BadInput(
                f"--column {given}: write PART=COLUMN, with PART one of {', '.join(Columns.model_fields)}{hint}"
            )
    try:
        return RowSource.model_validate({"columns": dict(columns) or None, "system": system, "encoding": encoding})
    except ValidationError as error:
        first = error.errors()[0]
        cause = first.get("ctx", {}).get("error", first["msg"])
        raise BadInput(f"--{str(first['loc'][0]).removesuffix('s')}: {cause}") from None
