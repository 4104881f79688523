"""Where a project keeps its files, and where the package keeps the example project."""

from pathlib import Path

RECIPE_FILE = Path("qlora.toml")
OUTPUT_FOLDER = "qlora-out"
"""Beside the recipe: candidates, packages and receipts, none of which is a cache."""
LAST_RUN = Path(OUTPUT_FOLDER, ".last-run")
"""Names the last run's receipt, where that went elsewhere and left an older one in the usual place."""


def template_folder() -> Path:
    """The copy inside an installed wheel, or the checkout that an editable install points to."""
    package = Path(__file__).parents[1]
    return package / "template" if (package / "template").is_dir() else package.parent
