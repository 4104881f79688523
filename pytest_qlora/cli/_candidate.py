"""Opening a recipe for a command that works on its candidate."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from pytest_qlora.core.recipe import Recipe
from pytest_qlora.measure.lab import Lab
from pytest_qlora.measure.validation import open_lab


def open_candidates_lab(
    recipe: Path, adapter: Path | None, command: str, tables: Sequence[str] = (), **overrides: Any
) -> Lab:
    """`adapter` takes the candidate's place. `tables` are those that the command reads besides."""

    def needs(read: Recipe) -> dict[str, str]:
        to_train = () if read.adapter else ("lora", "data")
        return dict.fromkeys(tables, command) | dict.fromkeys(to_train, "training a candidate")

    given = {"adapter": {"path": str(adapter.absolute())}} if adapter else {}
    return open_lab(recipe.absolute(), overrides | given, needs=needs)
