"""A project while it is being worked out."""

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
    folder: Path
    tables: dict[str, Any] = field(default_factory=dict)
    files: Files = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)
    """What was found."""
    assumed: list[str] = field(default_factory=list)
    """What was taken for granted, and changes the scores if it is wrong."""
    unpinned: str = ""
    """Why the base's commit could not be found."""
    left_behind: dict[str, str] = field(default_factory=dict)
    """The keys of another tool's config that the recipe lacks, each with the reason."""
    to_do: list[str] = field(default_factory=list)
    """What stands between this project and a PROMOTE, whatever the adapter is worth."""


def seen_from(folder: Path, path: Path) -> str:
    """How a recipe in `folder` names a path: relative where the two are likely to move together."""
    path = path.expanduser()
    # The last part stays as given, since a link such as `latest` is meant to be followed anew.
    path = path.resolve() if path.name in ("", "..") else path.parent.resolve() / path.name
    relative = os.path.relpath(path, folder.resolve())
    return str(path) if relative.startswith("../../") else relative


def row_source(columns: Mapping[str, str], system: str | None, encoding: str | None) -> RowSource:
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
