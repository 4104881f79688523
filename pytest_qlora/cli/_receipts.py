"""Options and look-ups shared by the commands on receipts."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from pytest_qlora.core.places import RECIPE_FILE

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


def nearest_recipe(start: Path | None = None) -> Path | None:
    here = start or Path.cwd()
    return next((folder / RECIPE_FILE for folder in (here, *here.parents) if (folder / RECIPE_FILE).is_file()), None)


def find_releases(given: Path | None, recipe: Path | None = None) -> "Releases":
    from pytest_qlora.gate.releases import Releases, releases_of

    if given:
        return Releases(given)
    recipe = recipe or nearest_recipe()
    return releases_of(recipe or RECIPE_FILE)
