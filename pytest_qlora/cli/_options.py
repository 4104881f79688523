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


def open_lab_for_candidate(
    recipe: Path, adapter: Path | None, command: str, tables: Sequence[str] = (), **overrides: Any
) -> "Lab":
    """Open the recipe's lab for a command that needs a candidate. `adapter`, if given, is that candidate.

    The recipe must have `tables`, and also `[lora]` and `[data]` if the candidate has to be trained. `command` is named
    in the error for a missing table. `overrides` replaces whole tables.
    """
    from pytest_qlora.subjects.validation import open_lab

    def needs(read: "Recipe") -> dict[str, str]:
        to_train = () if read.adapter else ("lora", "data")
        return dict.fromkeys(tables, command) | dict.fromkeys(to_train, "training a candidate")

    given = {"adapter": {"path": str(adapter.absolute())}} if adapter else {}
    return open_lab(recipe.absolute(), overrides | given, needs=needs)


LATEST_RECEIPT = Path("qlora-out/receipt.json")

ReceiptArgument = Annotated[Path, typer.Argument(help="A receipt, its signed envelope, or a folder that holds one.")]
KeyOption = Annotated[Path | None, typer.Option("--key", help="Require a signature by this public key.")]
ProjectOption = Annotated[
    Path | None, typer.Option("--project", help="The project's folder, if it is not found automatically.")
]
PackageOption = Annotated[
    Path | None, typer.Option("--package", help="The package's folder, if it is not found automatically.")
]
ReleasesOption = Annotated[
    Path | None, typer.Option("--releases", help="The folder of releases. Default: the recipe's [receipt] releases.")
]


def nearest_recipe(start: Path | None = None) -> Path | None:
    """Find the recipe in `start`, which defaults to the current folder, or in the closest folder above it."""
    here = start or Path.cwd()
    return next((folder / RECIPE_FILE for folder in (here, *here.parents) if (folder / RECIPE_FILE).is_file()), None)


def find_releases(given: Path | None, recipe: Path | None = None) -> "Releases":
    """Return the releases in the `given` folder, or else those of `recipe` or of the nearest recipe."""
    from pytest_qlora.gate.releases import Releases, releases_of

    if given:
        return Releases(given)
    recipe = recipe or nearest_recipe()
    return releases_of(recipe or RECIPE_FILE)


File = Annotated[
    str, typer.Argument(metavar="FILE", help="A JSONL, JSON, CSV, TSV, XLSX or Parquet file, or a Hub data set.")
]
Column = Annotated[
    list[str] | None,
    typer.Option(
        "--column",
        metavar="PART=COLUMN",
        help="Say which column holds a part of each row, as in prompt=text or completion=label. May be repeated.",
    ),
]
System = Annotated[str | None, typer.Option(help="The system prompt of every row that has none.")]
Encoding = Annotated[str | None, typer.Option(help="The file's encoding, such as cp1252, if not UTF-8 or UTF-16.")]


def columns_of(column: list[str] | None) -> dict[str, str]:
    """Turn the `--column PART=COLUMN` options into a mapping from part to column."""
    return dict(given.partition("=")[::2] for given in column or [])


def row_source(column: list[str] | None, system: str | None, encoding: str | None) -> "RowSource":
    from pytest_qlora.drafting.draft import row_source

    return row_source(columns_of(column), system, encoding)


class Quantization(StrEnum):
    nf4 = "nf4"
    fp4 = "fp4"
    int8 = "int8"
    none = "none"


Scorer = Annotated[str | None, typer.Option(help="The task's scorer: a built-in name, or path.py:function.")]
Train = Annotated[str | None, typer.Option(metavar="FILE", help="The training rows.")]
Base = Annotated[str | None, typer.Option(help="Use this base, not the recorded one: a folder or ID[@REVISION].")]
QuantizationOption = Annotated[Quantization | None, typer.Option(help="How the base is quantized when it is loaded.")]
Against = Annotated[
    list[str] | None,
    typer.Option(
        metavar="ADAPTER",
        help='Add an adapter as a baseline to beat: its folder, or "promoted" for the current release.',
    ),
]
FewShot = Annotated[
    int | None,
    typer.Option(
        min=0,
        metavar="N",
        help="Add a baseline to beat: the base with instructions and N examples in its prompt.",
    ),
]
AtLeast = Annotated[
    float | None, typer.Option(metavar="X", help="The lowest score that the task may have, such as 0.85.")
]
