"""Options shared by the commands that read rows."""

from typing import TYPE_CHECKING, Annotated

import typer

if TYPE_CHECKING:
    from pytest_qlora.core.recipe.sources import RowSource

File = Annotated[str, typer.Argument(metavar="FILE", help="JSONL, JSON, CSV, TSV, XLSX, Parquet, or a Hub data set.")]
Column = Annotated[
    list[str] | None,
    typer.Option("--column", metavar="PART=COLUMN", help="Map a column, as in prompt=text or completion=label."),
]
System = Annotated[str | None, typer.Option(help="The system prompt of every row that has none.")]
Encoding = Annotated[str | None, typer.Option(help="For a file that is not UTF-8 or UTF-16, such as cp1252.")]


def columns_of(column: list[str] | None) -> dict[str, str]:
    return dict(given.partition("=")[::2] for given in column or [])


def row_source(column: list[str] | None, system: str | None, encoding: str | None) -> "RowSource":
    from pytest_qlora.drafting.rows import row_source

    return row_source(columns_of(column), system, encoding)
