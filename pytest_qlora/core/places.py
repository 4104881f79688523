"""Where a project keeps things."""

from pathlib import Path

RECIPE_FILE = Path("qlora.toml")
OUTPUT_FOLDER = "qlora-out"
"""Beside the recipe: candidates, packages and receipts, none of which is a cache."""
LAST_RUN = Path(OUTPUT_FOLDER, ".last-run")
"""Names the last run's receipt, where that went elsewhere and left an older one in the usual place."""
