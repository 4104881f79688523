"""How rows are to be read, from a command's options."""

from collections.abc import Mapping

from pydantic import ValidationError

from pytest_qlora.core.errors import BadInput
from pytest_qlora.core.recipe.sources import Columns, RowSource
from pytest_qlora.core.text import nearest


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
