"""`qlora split`: training, validation and test files with no question in two of them."""

from pathlib import Path
from typing import Annotated

import typer

from pytest_qlora.cli._output import JsonOption, show
from pytest_qlora.cli._rows import Column, Encoding, File, System, row_source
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
    from pytest_qlora.data import splitting, writing
    from pytest_qlora.data.personal import mask_record
    from pytest_qlora.data.reader import Reader
    from pytest_qlora.data.repeats import identity_of

    if not 0 < validation + test < 1:
        raise BadInput(f"--validation and --test must add up to more than 0 and less than 1, not {validation + test:g}")
    shares = {"train": 1 - validation - test, "validation": validation, "test": test}
    files = {name: out / f"{name}.jsonl" for name, share in shares.items() if share}
    writing.refuse_existing(files.values())
    source = row_source(column, system, encoding)
    reader = Reader(file, Path(), source)
    read = rows = list(reader)
    if mask:  # Before splitting, since two rows may differ in nothing else.
        rows = [
            row.model_copy(update={key: mask_record(getattr(row, key)) for key in ("messages", "tools")})
            for row in rows
        ]
    masked = sum(before != after for before, after in zip(read, rows, strict=True))
    if drop_duplicates:
        firsts = {identity_of(row): index for index, row in reversed(list(enumerate(rows)))}
        rows = [rows[index] for index in sorted(firsts.values())]
    result = splitting.split_rows(
        rows,
        {name: shares[name] for name in files},
        splitting.column_of(rows, stratify) if stratify else splitting.labels_of(rows),
        splitting.column_of(rows, group) if group else None,
        seed,
    )
    for name, part in result.parts.items():
        records = (writing.with_its_columns(row, source) for row in part)
        writing.write_records(files[name], map(mask_record, records) if mask else records, like=reader.path)

    report = {
        "rows": len(read),
        "splits": {name: len(part) for name, part in result.parts.items()},
        "strata": result.strata,
        "masked_rows": masked,
        "dropped_duplicates": len(read) - len(rows),
        "skipped_lines": reader.skipped.total(),
        "near_duplicates_together": result.near_duplicates_together,
    }
    lines = [f"{files[name]}: {count(len(part), 'row')}" for name, part in result.parts.items()]
    lines += [f"stratified over {result.strata:,} values"] * (result.strata > 1)
    lines += [f"masked personal data in {count(masked, 'row')}"] * mask
    lines += [f"dropped {count(len(read) - len(rows), 'duplicate')}"] * drop_duplicates
    lines += [f"not read as rows: {count(number, 'line')} {why}" for why, number in reader.skipped.items()]
    if not result.near_duplicates_together:
        lines.append("warning: so many rows are alike that only those with the same question were kept together")
    show(lines, report, as_json=as_json)
