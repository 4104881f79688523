"""Where a project keeps its files, and where the package keeps the example project."""

from pathlib import Path

RECIPE_FILE = Path("qlora.toml")
OUTPUT_FOLDER = "qlora-out"
"""The folder beside the recipe for candidates, packages and receipts. Nothing in it is a cache."""
LAST_RUN = Path(OUTPUT_FOLDER, ".last-run")
"""A file that names the last run's receipt, if that was written elsewhere and an older one is in the usual place."""


def template_folder() -> Path:
    """Return the example project's folder: the copy in an installed wheel, or the checkout of an editable install."""
    package = Path(__file__).parents[1]
    return package / "template" if (package / "template").is_dir() else package.parent
