"""What the author of a custom trainer imports: `Setup`, and `main` to run the trainer's file as a script."""

import argparse
import os
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

from pytest_qlora.core.errors import QloraError, boundary
from pytest_qlora.core.paths import RECIPE_FILE
from pytest_qlora.core.usercode import Setup

__all__ = ["Setup", "main"]


def main(build: Callable[[Setup], Any]) -> None:
    """Run a trainer file as a script: train the recipe's candidate with `build`, and print its folder."""
    from pytest_qlora.lab.candidate import trained_candidate
    from pytest_qlora.subjects.validation import open_lab

    parser = argparse.ArgumentParser(description="Train the adapter that a recipe describes.")
    parser.add_argument("recipe", nargs="?", type=Path, default=RECIPE_FILE)
    file = parser.parse_args().recipe.absolute()
    trainer = os.path.relpath(build.__code__.co_filename, file.parent)
    try:
        with boundary():
            lab = open_lab(file, {"trainer": {"build": f"{trainer}:{build.__name__}"}})
            print(trained_candidate(lab).path)
    except QloraError as error:
        print(error, file=sys.stderr)
        raise SystemExit(2) from None
