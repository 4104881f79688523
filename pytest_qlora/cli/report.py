"""`qlora report` and `qlora diff`: show one receipt, or compare two."""

import json
import os
from enum import StrEnum
from pathlib import Path
from typing import Annotated

import typer

from pytest_qlora.cli._options import LATEST_RECEIPT, ReceiptArgument, ReleasesOption, find_releases, nearest_recipe
from pytest_qlora.cli._output import JsonOption, save, show
from pytest_qlora.core.errors import BadInput
from pytest_qlora.core.text import printable


class Format(StrEnum):
    html = "html"
    markdown = "markdown"
    md = "md"
    csv = "csv"


_SUFFIXES = {".md": Format.markdown, ".markdown": Format.markdown, ".csv": Format.csv}


def register(app: typer.Typer) -> None:
    app.command()(report)
    app.command()(diff)


def report(
    receipt: ReceiptArgument = LATEST_RECEIPT,
    form: Annotated[
        Format | None, typer.Option("--format", help="The format. Default: from the suffix of --output, or else html.")
    ] = None,
    output: Annotated[
        Path | None,
        typer.Option(
            "--output",
            "-o",
            help="The file to write, or - for standard output. Default: beside the receipt for HTML, and otherwise -.",
        ),
    ] = None,
    against: Annotated[Path | None, typer.Option(help="Compare with this receipt, not the promoted one.")] = None,
    rows: Annotated[bool, typer.Option("--rows", help="Write every row with its answers and scores, as CSV.")] = False,
    as_json: JsonOption = False,
) -> None:
    """Render a receipt as HTML, Markdown or CSV.

    The HTML is one page that works offline. The CSV lists the cohorts, or with --rows every row.
    """
    from pytest_qlora.core.frozen import plain
    from pytest_qlora.gate.comparison import compare, compare_with_promoted
    from pytest_qlora.gate.files import is_version
    from pytest_qlora.gate.reading import RECEIPT
    from pytest_qlora.gate.verification import readable_receipt, sound_receipt
    from pytest_qlora.report import html, markdown
    from pytest_qlora.report.rows import cohorts_csv, receipt_records, records_csv

    read, violations = readable_receipt(receipt)
    if violations:  # The report must not show PROMOTE for a receipt that fails verification.
        reasons = [f"this receipt is refused: {violation}" for violation in violations]
        decision = "REJECT" if read.predicate.decision == "REJECT" else "HOLD"
        run = read.predicate.model_copy(update={"decision": decision, "reasons": reasons})
        read = read.model_copy(update={"predicate": run})
    promoted = (
        compare(sound_receipt(against), read, against.name)
        if against
        else compare_with_promoted(read, find_releases(None, nearest_recipe(receipt.absolute().parent)))
    )
    form = form or _SUFFIXES.get(output.suffix.lower() if output else "", Format.csv if rows else Format.html)
    if rows and form is not Format.csv:
        raise BadInput(f"--rows writes CSV, and not {form.value}")
    if rows:
        text = records_csv(receipt_records(read.predicate))
    elif form is Format.csv:
        text = cohorts_csv(read)
    else:
        text = (html.page if form is Format.html else markdown.summary)(read, promoted)
    if output is None and form is Format.html:
        # A release's folder must never change, so its report goes to the current folder.
        file = receipt / RECEIPT if receipt.is_dir() else receipt
        output = Path("report.html") if is_version(file.parent) else html.beside(file)
        if output.exists() and not html.is_report(output):
            raise BadInput(f"{output} exists and is not a report; name another file with --output")
    data = {"decision": read.predicate.decision, "violations": violations}
    if output is None or str(output) == "-":
        typer.echo(json.dumps(plain(data) | {"text": text}) if as_json else text, nl=as_json)
    else:
        save(output, text)
        show([f"{read.predicate.decision}: {output}"], data | {"path": str(output)}, as_json=as_json)
    for violation in violations:
        typer.echo(printable(f"refused: {violation}"), err=True)
    raise typer.Exit(1 if violations else 0)


def diff(
    first: Annotated[
        Path,
        typer.Argument(
            help="The earlier receipt. If it is the only one given, it is compared with the current release."
        ),
    ] = LATEST_RECEIPT,
    second: Annotated[Path | None, typer.Argument(help="The later receipt.")] = None,
    loss_at_most: Annotated[
        float | None, typer.Option(min=0, help="Exit with 1 unless every cohort is shown to lose no more than this.")
    ] = None,
    releases: ReleasesOption = None,
    as_json: JsonOption = False,
) -> None:
    """Compare two receipts.

    This compares their adapters row by row, and lists what changed between the runs.
    """
    from pytest_qlora.core.verdict import Violation
    from pytest_qlora.gate.comparison import compare
    from pytest_qlora.gate.verification import sound_receipt
    from pytest_qlora.report.terminal import comparison_lines

    if second is None:
        store = find_releases(releases)
        if (version := store.current()) is None:
            raise BadInput(f"nothing has been promoted in {store.folder}, so name two receipts")
        first, second = store.folder / version, first
    before, after = sound_receipt(first), sound_receipt(second)
    found = compare(before, after, str(first))
    violations = []
    if loss_at_most is not None:
        unknown = found.not_comparable or ({} if found.cohorts else {"cohorts": "neither run scored one"})
        violations = [Violation(code="diff.not_comparable", message=f"{name}: {why}") for name, why in unknown.items()]
        violations += [
            Violation(
                code="diff.breach" if cohort.high < -loss_at_most else "diff.inconclusive",
                message=f"{cohort.name} may have lost {-cohort.low:.3f}; the loss may be at most {loss_at_most:g}",
            )
            for cohort in found.cohorts
            if not cohort.low >= -loss_at_most
        ]
    decisions = [before.predicate.decision, after.predicate.decision]
    head = f"{decisions[0]} ({os.path.relpath(first)}) -> {decisions[1]} ({os.path.relpath(second)})"
    data = {
        "decisions": decisions,
        "cohorts": found.cohorts,
        "not_comparable": found.not_comparable,
        "changes": {section: {name: pair for name, *pair in changes} for section, changes in found.changes.items()},
        "violations": violations,
    }
    show([head, *comparison_lines(found), *map(str, violations)], data, as_json=as_json)
    raise typer.Exit(1 if violations else 0)
