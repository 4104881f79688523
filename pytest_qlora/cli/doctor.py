"""`qlora doctor`: test this machine's GPU and libraries."""

import time
from pathlib import Path
from typing import Annotated

import typer

from pytest_qlora.cli._output import JsonOption, finish
from pytest_qlora.core.paths import RECIPE_FILE


def register(app: typer.Typer) -> None:
    app.command()(doctor)


def doctor(
    recipe: Annotated[
        Path | None, typer.Option(help="Test what this recipe needs. Default: ./qlora.toml, if it exists.")
    ] = None,
    lock: Annotated[Path | None, typer.Option(help="Compare installed versions with this lock file.")] = None,
    as_json: JsonOption = False,
) -> None:
    """Test this machine's GPU and libraries.

    They are really run, and each problem is printed with how to fix it.
    """
    from pytest_qlora.checks import can_train
    from pytest_qlora.core.recipe import parse_recipe, read_tables
    from pytest_qlora.lab.lab import workers_for
    from pytest_qlora.lab.workers import Workers, cache_folder
    from pytest_qlora.subjects.environment.measure import examine

    file = recipe or RECIPE_FILE
    parsed = parse_recipe(read_tables(file), file) if recipe or file.is_file() else None
    now = time.time()  # People run this after something has changed, so cached results are not used.
    workers = workers_for(parsed, fresh_since=now) if parsed else Workers(cache_folder(None), fresh_since=now)
    if parsed and parsed.environment.lock and not lock:
        lock = parsed.path(parsed.environment.lock)
    installation = examine(workers, parsed, lock)
    finish(can_train(installation), as_json=as_json, environment=installation)
