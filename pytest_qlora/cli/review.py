"""`qlora review`: write a blind review sheet, or import the reviewers' verdicts."""

import json
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from pytest_qlora.cli._output import JsonOption, finish
from pytest_qlora.core.errors import BadInput
from pytest_qlora.core.paths import RECIPE_FILE
from pytest_qlora.core.text import count, printable

if TYPE_CHECKING:
    from pytest_qlora.lab.lab import Lab


def register(app: typer.Typer) -> None:
    app.command()(review)


def review(
    verdicts: Annotated[
        Path | None,
        typer.Option("--import", help="Import this filled-in sheet, or the file that the review page saved."),
    ] = None,
    reviewer: Annotated[
        str | None, typer.Option(help="The reviewer's name. Default: the imported file's name.")
    ] = None,
    replace: Annotated[bool, typer.Option("--replace", help="Replace this reviewer's earlier verdicts.")] = False,
    recipe: Annotated[Path, typer.Option(help="The recipe, with a [review] table.")] = RECIPE_FILE,
    adapter: Annotated[Path | None, typer.Option(help="Review this adapter, not the recipe's candidate.")] = None,
    win_rate_at_least: Annotated[
        float,
        typer.Option(help="With --import, the lowest win rate that passes. The gate uses the contract's own limit."),
    ] = 0.5,
    rating_loss_at_most: Annotated[
        float,
        typer.Option(
            min=0,
            help="With --import, the largest fall in a rating that passes, in points out of 5. "
            "The gate uses the contract's own limit.",
        ),
    ] = 0.5,
    as_json: JsonOption = False,
) -> None:
    """Have people compare the candidate's answers with the base's.

    This writes a blind sheet, which does not say which model gave which answer. With --import, it stores a reviewer's
    verdicts and judges all the verdicts so far.
    """
    from pytest_qlora.cli._options import open_lab_for_candidate
    from pytest_qlora.core.recipe import read_tables
    from pytest_qlora.subjects.preference.checks import reviewers_prefer
    from pytest_qlora.subjects.preference.review import reviewed, store_marks
    from pytest_qlora.subjects.preference.sheets import read_marks

    if verdicts is None and (reviewer or replace):
        raise BadInput("--reviewer and --replace can have no effect without --import")
    if "review" not in read_tables(recipe):
        raise BadInput(f"{recipe.name} has no [review]; add that line, which also makes the gate wait for verdicts")
    lab = open_lab_for_candidate(recipe, adapter, "`qlora review`")
    if verdicts is None:
        return _write_sheet(lab, as_json=as_json)
    if (sheet := reviewed(lab).sheet) is None:
        raise BadInput(
            f"review.other_adapter: no sheet was made for this adapter and these prompts, so {verdicts.name} is "
            "not about them; `qlora review` makes one"
        )
    store_marks(lab, reviewer or verdicts.stem, read_marks(verdicts, sheet), replace=replace)
    limits = {"win_rate_at_least": win_rate_at_least, "rating_loss_at_most": rating_loss_at_most}
    finish(reviewers_prefer(reviewed(lab), **limits), as_json=as_json)


def _write_sheet(lab: "Lab", *, as_json: bool) -> None:
    from pytest_qlora.core.files import write_atomically
    from pytest_qlora.subjects.preference.review import KEY, read_or_make_sheet, review_folder
    from pytest_qlora.subjects.preference.sheets import sheet_csv, sheet_page

    sheet, folder = read_or_make_sheet(lab), review_folder(lab)
    page, table = folder / f"{sheet.id}.html", folder / f"{sheet.id}.csv"
    for file, render in ((page, sheet_page), (table, sheet_csv)):
        if not file.exists():  # Someone may be filling it in.
            write_atomically(file, render(sheet))
    if as_json:
        typer.echo(json.dumps({"sheet": sheet.id, "items": len(sheet.items), "page": str(page), "csv": str(table)}))
        return
    page, table = (file.relative_to(Path.cwd()) if file.is_relative_to(Path.cwd()) else file for file in (page, table))
    lines = [
        f"{count(len(sheet.items), 'item')} to review. Send either file, but not {KEY}, which identifies the models:",
        f"  {page}",
        f"  {table}  (a_is: better, tie or worse than B; ratings: 1 to 5)",
        "Then: qlora review --import FILE",
    ]
    typer.echo(printable("\n".join(lines)))
