"""What the commands on receipts share."""

import json
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from pytest_qlora.core.errors import BadInput
from pytest_qlora.core.places import RECIPE_FILE
from pytest_qlora.core.text import printable

if TYPE_CHECKING:
    from pytest_qlora.gate.releases import Releases

LATEST = Path("qlora-out/receipt.json")

ReceiptArgument = Annotated[Path, typer.Argument(help="A receipt, its signed envelope, or a folder that holds one.")]
KeyOption = Annotated[Path | None, typer.Option("--key", help="Require a signature by this public key.")]
ProjectOption = Annotated[Path | None, typer.Option("--project", help="The recipe's folder, if it is not found.")]
PackageOption = Annotated[Path | None, typer.Option("--package", help="The package's folder, if it is not found.")]
ReleasesOption = Annotated[
    Path | None, typer.Option("--releases", help="The folder of versions. Default: the recipe's [receipt] releases.")
]
JsonOption = Annotated[bool, typer.Option("--json", help="Print one JSON object.")]


def show(lines: Iterable[str], data: dict[str, Any], *, as_json: bool) -> None:
    from pytest_qlora.gate.recomputing import plain

    typer.echo(json.dumps(plain(data), indent=2) if as_json else printable("\n".join(lines)))


@contextmanager
def file_errors(doing: str) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise BadInput(
            f"cannot {doing}: {error.strerror}" + (f": {error.filename}" if error.filename else "")
        ) from None


def nearest_recipe(start: Path | None = None) -> Path | None:
    here = start or Path.cwd()
    return next((folder / RECIPE_FILE for folder in (here, *here.parents) if (folder / RECIPE_FILE).is_file()), None)


def find_releases(given: Path | None, recipe: Path | None = None) -> "Releases":
    from pytest_qlora.gate.releases import Releases, releases_of

    if given:
        return Releases(given)
    recipe = recipe or nearest_recipe()
    return releases_of(recipe or RECIPE_FILE)
