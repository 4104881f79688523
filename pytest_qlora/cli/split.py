"""`qlora split`: write training, validation and test files that share no question."""

from pathlib import Path
from typing import Annotated

import typer

from pytest_qlora.cli._options import Column, Encoding, File, System, row_source
from pytest_qlora.cli._output import JsonOption, show
from pytest_qlora.core.errors import BadInput
from pytest_qlora.core.text import count


def register(app: typer.Typer) -> None:
    app.command()(split)


def split(
    file: File,
    out: Annotated[
        Path, typer.Option(metavar="DIR", help="The folder for train.jsonl, validation.jsonl and test.jsonl.")
    ],
    validation: Annotated[
        float, typer.Option(min=0, max=1, metavar="SHARE", help="The share of rows for validation.jsonl.")
    ] = 0.1,
    test: Annotated[float, typer.Option(min=0, max=1, metavar="SHARE", help="The share of rows for test.jsonl.")] = 0.1,
    seed: Annotated[int, typer.Option(help="The same seed and file give the same split.")] = 0,
    stratify: Annotated[
        str | None,
        typer.Option(
            metavar="COLUMN",
            help="Give each file the same mix of this column's values. Default: the answers, if they are class labels.",
        ),
    ] = None,
    group: Annotated[
        str | None, typer.Option(metavar="COLUMN", help="Keep rows with the same value in this column in one file.")
    ] = None,
    mask: Annotated[bool, typer.Option("--mask", help="Replace personal data with placeholders first.")] = False,
    drop_duplicates: Annotated[
        bool, typer.Option("--drop-duplicates", help="Keep only the first of identical rows.")
    ] = False,
    column: Column = None,
    system: System = None,
    encoding: Encoding = None,
    as_json: JsonOption = False,
) -> None:
    """Split rows into training, validation and test files.

    The split is seeded and stratified, and no question ends up in two files.
    """
    from pytest_qlora.data import writing
    from pytest_qlora.data.encoding import batches
    from pytest_qlora.data.reader import Reader
    from pytest_qlora.subjects.dataset.splitting import Splitter, Spool

    if not 0 < validation + test < 1:
        raise BadInput(f"--validation and --test must add up to more than 0 and less than 1, not {validation + test:g}")
    shares = {"train": 1 - validation - test, "validation": validation, "test": test}
    files = {name: out / f"{name}.jsonl" for name, share in shares.items() if share}
    writing.refuse_existing(files.values())
    reader, splitter = Reader(file, Path(), row_source(column, system, encoding)), Splitter(stratify, group)
    with Spool(out, reader.source, mask=mask, drop_duplicates=drop_duplicates) as spool:
        for batch in batches(spool.keep(reader)):
            splitter.add(batch)
        result = splitter.deal({name: shares[name] for name in files}, seed, spool.rows())
        writing.write_lines({files[name]: spool.lines(part) for name, part in result.parts.items()}, like=reader.path)
    report = {
        "rows": reader.formats.total(),
        "splits": {name: len(part) for name, part in result.parts.items()},
        "strata": result.strata,
        "masked_rows": spool.masked,
        "dropped_duplicates": spool.dropped,
        "skipped_lines": reader.skipped.total(),
        "unread_columns": reader.unread_columns,
        "near_duplicates_together": result.near_duplicates_together,
    }
    lines = [f"{files[name]}: {count(len(part), 'row')}" for name, part in result.parts.items()]
    reason = "the column has only one value" if stratify else "the answers are not class labels; see --stratify"
    lines.append(f"stratified over {result.strata:,} values" if result.strata > 1 else f"not stratified: {reason}")
    lines += [f"masked personal data in {count(spool.masked, 'row')}"] * mask
    lines += [f"dropped {count(spool.dropped, 'duplicate')}"] * drop_duplicates
    lines += [f"not read as rows: {count(number, 'line')} {why}" for why, number in reader.skipped.items()]
    lines += [f"warning: {reader.unread_note}"] * bool(reader.unread_note)
    if not result.near_duplicates_together:
        lines.append("warning: so many rows are alike that only those with the same question were kept together")
    show(lines, report, as_json=as_json)
