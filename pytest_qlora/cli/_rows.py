"""Options shared by the commands that read rows."""

from typing import TYPE_CHECKING, Annotated

import typer

from pytest_qlora.core.errors import BadInput
from pytest_qlora.core.text import nearest

if TYPE_CHECKING:
    from pytest_qlora.core.recipe.sources import RowSource

File = Annotated[str, typer.Argument(metavar="FILE", help="JSONL, JSON, CSV, TSV, Parquet, or a Hub data set.")]
Column = Annotated[
    list[str] | None,
    typer.Option("--column", metavar="PART=COLUMN", help="Map a column, as in prompt=text or completion=label."),
]
System = Annotated[str | None, typer.Option(help="The system prompt of every row that has none.")]
Encoding = Annotated[str | None, typer.Option(help="For a file that is not UTF-8 or UTF-16, such as cp1252.")]


def row_source(column: list[str] | None, system: str | None, encoding: str | None) -> "RowSource":
    from pydantic import ValidationError

    from pytest_qlora.core.recipe.sources import Columns, RowSource

    columns = {}
    for given in column or []:
        part, _, place = given.partition("=")
        if part not in Columns.model_fields or not place:
            hint = nearest(part, Columns.model_fields) if place else ""
            raise BadInput(
                f"--column {given}: write PART=COLUMN, with PART one of {', '.join(Columns.model_fields)}{hint}"
            )
        columns[part] = place
    try:
        return RowSource.model_validate({"columns": columns or None, "system": system, "encoding": encoding})
    except ValidationError as error:
        first = error.errors()[0]
        raise BadInput(f"--{str(first['loc'][0]).removesuffix('s')}: {first['ctx']['error']}") from None
