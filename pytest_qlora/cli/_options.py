"""Options and look-ups that several commands share."""

from collections.abc import Sequence
from enum import StrEnum
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from pytest_qlora.core.paths import RECIPE_FILE

if TYPE_CHECKING:
    from pytest_qlora.core.recipe import Recipe
    from pytest_qlora.core.recipe.sources import RowSource
    from pytest_qlora.gate.releases import Releases
    from pytest_qlora.lab.lab import Lab


def open_candidates_lab(
    recipe: Path, adapter: Path | None, command: str, tables: Sequence[str] = (), **overrides: Any
) -> "Lab":
    """`adapter` takes the candidate's place. `tables` are those that the command reads besides."""
    from pytest_qlora.subjects.validation import open_lab

    def needs(read: "Recipe") -> dict[str, str]:
        to_train = () if read.adapter else ("lora", "data")
        return dict.fromkeys(tables, command) | dict.fromkeys(to_train, "training a candidate")

    given = {"adapter": {"path": str(adapter.absolute())}} if adapter else {}
    return open_lab(recipe.absolute(), overrides | given, needs=needs)


LATEST = Path("qlora-out/receipt.json")

ReceiptArgument = Annotated[Path, typer.Argument(help="A receipt, its signed envelope, or a folder that holds one.")]
KeyOption = Annotated[Path | None, typer.Option("--key", help="Require a signature by this public key.")]
ProjectOption = Annotated[Path | None, typer.Option("--project", help="The recipe's folder, if it is not found.")]
PackageOption = Annotated[Path | None, typer.Option("--package", help="The package's folder, if it is not found.")]
ReleasesOption = Annotated[
    Path | None, typer.Option("--releases", help="The folder of versions. Default: the recipe's [receipt] releases.")
]


def nearest_recipe(start: Path | None = None) -> Path | None:
    here = start or Path.cwd()
    return next((folder / RECIPE_FILE for folder in (here, *here.parents) if (folder / RECIPE_FILE).is_file()), None)


def find_releases(given: Path | None, recipe: Path | None = None) -> "Releases":
    from pytest_qlora.gate.releases import Releases, releases_of

    if given:
        return Releases(given)
    recipe = recipe or nearest_recipe()
    return releases_of(recipe or RECIPE_FILE)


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
    from pytest_qlora.drafting.draft import row_source

    return row_source(columns_of(column), system, encoding)


class Quantization(StrEnum):
    nf4 = "nf4"
    fp4 = "fp4"
    int8 = "int8"
    none = "none"


Scorer = Annotated[str | None, typer.Option(help="The task's scorer: a built-in, or path.py:function.")]
Train = Annotated[str | None, typer.Option(metavar="FILE", help="The training rows.")]
Base = Annotated[str | None, typer.Option(help="A folder or ID[@REVISION], in place of the recorded base.")]
QuantizationOption = Annotated[Quantization | None, typer.Option(help="How the base is loaded.")]
Against = Annotated[
    list[str] | None, typer.Option(metavar="ADAPTER", help='An adapter to beat: its folder, or "promoted".')
]
FewShot = Annotated[
    int | None, typer.Option(min=0, metavar="N", help="A baseline to beat: the base with instructions and N examples.")
]
AtLeast = Annotated[float | None, typer.Option(metavar="X", help="A floor for the task's score, such as 0.85.")]
