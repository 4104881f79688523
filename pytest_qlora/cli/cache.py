"""`qlora cache`: list or prune cached measurements."""

from enum import StrEnum
from pathlib import Path
from typing import Annotated

import typer

from pytest_qlora.cli._options import nearest_recipe
from pytest_qlora.cli._output import JsonOption, show
from pytest_qlora.core.errors import BadInput
from pytest_qlora.core.files import clear_left_overs
from pytest_qlora.core.paths import OUTPUT_FOLDER
from pytest_qlora.core.text import count, table_lines
from pytest_qlora.core.units import format_size, parse_size

_DEFAULT_MAX_AGE_DAYS = 30


class Action(StrEnum):
    list = "list"
    prune = "prune"


def register(app: typer.Typer) -> None:
    app.command()(cache)


def cache(
    action: Annotated[Action, typer.Argument(help="What to do with the cache.")] = Action.list,
    older_than: Annotated[
        float | None,
        typer.Option(
            min=0,
            metavar="DAYS",
            help=f"Prune items that were not used for this many days. Default: {_DEFAULT_MAX_AGE_DAYS}.",
        ),
    ] = None,
    max_size: Annotated[
        str | None,
        typer.Option(help='Prune the least recently used items until the cache fits this size, such as "5 GiB".'),
    ] = None,
    everything: Annotated[bool, typer.Option("--all", help="Prune everything.")] = False,
    dry_run: Annotated[bool, typer.Option("--dry-run", help="Only say what would be pruned.")] = False,
    recipe: Annotated[Path | None, typer.Option(help="The project's recipe. Default: the nearest qlora.toml.")] = None,
    as_json: JsonOption = False,
) -> None:
    """List or prune cached measurements.

    Candidates, packages, receipts and releases are never touched.
    """
    from pytest_qlora.lab.cache import PARTS, entries, prune
    from pytest_qlora.lab.workers import cache_folder

    if recipe and not recipe.is_file():
        raise BadInput(f"--recipe: no such file: {recipe}")
    if action is Action.list and (older_than is not None or max_size or everything or dry_run):
        raise BadInput("--older-than, --max-size, --all and --dry-run are options of `qlora cache prune`")
    try:
        most_bytes = parse_size(max_size) if max_size else None
    except ValueError as error:
        raise BadInput(f"--max-size: {error}") from None
    recipe = recipe or nearest_recipe()
    folder = cache_folder(recipe.absolute().parent if recipe else None)
    if action is Action.list:
        found = entries(folder)
    else:
        days = 0 if everything else _DEFAULT_MAX_AGE_DAYS if older_than is None and not max_size else older_than
        found = prune(folder, days=days, most_bytes=most_bytes, dry_run=dry_run)
        for place in () if dry_run or not recipe else (recipe.parent / OUTPUT_FOLDER).glob("*/"):
            clear_left_overs(place)
    parts = {part: [e.size_bytes for e in found if e.path.parent.name == part] for part in PARTS}
    total = sum(entry.size_bytes for entry in found)
    verb = "contains" if action is Action.list else "would remove" if dry_run else "removed"
    lines = [f"{folder}: {verb} {count(len(found), 'item')}, {format_size(total)}"]
    rows = [(f"{len(sizes):,}", format_size(sum(sizes)), PARTS[part]) for part, sizes in parts.items() if sizes]
    lines += [f"  {line}" for line in table_lines(rows, align=">>")]
    sums = {part: {"items": len(sizes), "size_bytes": sum(sizes)} for part, sizes in parts.items()}
    show(lines, {"path": str(folder), "items": len(found), "size_bytes": total, "parts": sums}, as_json=as_json)
