"""`qlora split`: training, validation and test files with no question in two of them."""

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
    out: Annotated[Path, typer.Option(metavar="DIR", help="For train.jsonl, validation.jsonl and test.jsonl.")],
    validation: Annotated[float, typer.Option(min=0, max=1, metavar="SHARE")] = 0.1,
    test: Annotated[float, typer.Option(min=0, max=1, metavar="SHARE")] = 0.1,
    seed: int = 0,
    stratify: Annotated[
        str | None, typer.Option(metavar="COLUMN", help="Keep its shares. By default, the answer where it is a label.")
    ] = None,
    group: Annotated[str | None, typer.Option(metavar="COLUMN", help="Rows that share it stay together.")] = None,
    mask: Annotated[bool, typer.Option("--mask", help="Replace personal data first.")] = False,
    drop_duplicates: Annotated[bool, typer.Option("--drop-duplicates", help="Keep one of each exact repeat.")] = False,
    column: Column = None,
    system: System = None,
    encoding: Encoding = None,
    as_json: JsonOption = False,
) -> None:
    """Make seeded, stratified, leak-free splits."""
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
    unstratified = f"not stratified: {'one value' if stratify else 'the answers are no classes; see --stratify'}"
    lines.append(f"stratified over {result.strata:,} values" if result.strata > 1 else unstratified)
    lines += [f"masked personal data in {count(spool.masked, 'row')}"] * mask
    lines += [f"dropped {count(spool.dropped, 'duplicate')}"] * drop_duplicates
    lines += [f"not read as rows: {count(number, 'line')} {why}" for why, number in reader.skipped.items()]
    lines += [f"warning: {reader.unread_note}"] * bool(reader.unread_note)
    if not result.near_duplicates_together:
        lines.append("warning: so many rows are alike that only those with the same question were kept together")
    show(lines, report, as_json=as_json)
