"""Write a review sheet as CSV or as a web page, and read the verdicts from a sheet that a reviewer has filled in."""

import base64
import csv
import hashlib
import io
import logging
import unicodedata
from importlib.resources import files
from pathlib import Path

from jinja2 import Environment, StrictUndefined

from pytest_qlora.core import limits
from pytest_qlora.core.decoding import decode_spreadsheet_export
from pytest_qlora.core.errors import BadInput
from pytest_qlora.core.rows import key_of
from pytest_qlora.core.text import count, excerpt, inert, printable, some_of
from pytest_qlora.data.reading.records import Damaged
from pytest_qlora.data.reading.table_records import Header, lenient_table, sheet_table
from pytest_qlora.data.reading.workbook import is_workbook, sheets_of
from pytest_qlora.subjects.preference.evidence import Mark, Marks, Sheet

_VERDICT_SPELLINGS = {"better": "better", "tie": "tie", "worse": "worse", "a": "better", "b": "worse"}
"""What a reviewer may type in the a_is column, and what it says about answer A."""
_PROBLEMS_SHOWN = 10


def rating_columns(sheet: Sheet) -> list[str]:
    return [f"{name}_{side}" for name in sheet.criteria for side in "ab"]


def visible(text: str) -> str:
    """Escape control characters and direction overrides. Zero-width joiners stay: emoji and Persian need them."""
    return "".join(
        ascii(char)[1:-1]
        if (unicodedata.category(char) in ("Cc", "Cs") and char not in "\n\t") or "\u202a" <= char <= "\u202e"
        else char
        for char in text.replace("\r\n", "\n")
    )


def sheet_csv(sheet: Sheet) -> str:
    out = io.StringIO()
    writer, to_fill = csv.writer(out, quoting=csv.QUOTE_ALL), ["a_is", *rating_columns(sheet), "note"]
    writer.writerow(["sheet", "item", "prompt", "reference", "answer_a", "answer_b", *to_fill])
    for number, item in enumerate(sheet.items, start=1):
        texts = (inert(visible(text)) for text in (item.prompt, item.reference or "", *item.shown))
        writer.writerow([sheet.id, number, *texts, *[""] * len(to_fill)])
    return "\ufeff" + out.getvalue()  # Excel reads UTF-8 only after a byte-order mark.


def sheet_page(sheet: Sheet) -> str:
    """Render the sheet as one HTML page that works offline."""
    template, script = (files(__package__).joinpath(name).read_text("utf-8") for name in ("review.html", "review.js"))
    environment = Environment(autoescape=True, undefined=StrictUndefined, trim_blocks=True, lstrip_blocks=True)
    # Only what a reviewer may see reaches the template.
    items = [[visible(text) for text in (item.prompt, item.reference or "", *item.shown)] for item in sheet.items]
    return environment.from_string(template).render(
        id=sheet.id,
        items=items,
        criteria=sheet.criteria,
        columns=["a_is", *rating_columns(sheet)],
        script=script,
        script_hash=base64.b64encode(hashlib.sha256(script.encode()).digest()).decode(),
    )


def read_marks(file: Path, sheet: Sheet) -> Marks:
    """Read a filled sheet, skipping items that have no verdict yet. BadInput lists the rows that cannot be used."""
    marks: dict[int, Mark] = {}
    problems = []
    for line, row in _read_rows(file, ["sheet", "item", "a_is", *rating_columns(sheet)]):
        if not any(row.values()):
            continue
        if row["sheet"] != sheet.id:
            raise BadInput(
                f"review.other_adapter: {file.name}, row {line}, is from sheet {excerpt(row['sheet'], 20)}, which was "
                f'made for another adapter or other prompts; this adapter\'s sheet is "{sheet.id}"'
            )
        try:
            number = _whole_number(row, "item", len(sheet.items))
            if number in marks:
                raise ValueError(f"item {number} is there twice")
            if any(row[key_of(column)] for column in ("a_is", *rating_columns(sheet))):
                marks[number] = _read_mark(row, sheet)
        except ValueError as error:
            problems.append(f"\n  row {line}: {error}")
    if problems:
        shown = problems[:_PROBLEMS_SHOWN] + ["\n  ..."] * (len(problems) > _PROBLEMS_SHOWN)
        raise BadInput(f"{file.name} has {count(len(problems), 'problem')}, and was not imported:{''.join(shown)}")
    if not marks:
        raise BadInput(f"{file.name} has no verdicts; fill in a_is with better, tie or worse")
    return Marks(sheet=sheet.id, items=dict(sorted(marks.items())))


def _read_mark(row: dict[str, str], sheet: Sheet) -> Mark:
    if row["a_is"].lower() not in _VERDICT_SPELLINGS:
        raise ValueError(f"a_is must be better, tie or worse, not {excerpt(row['a_is'], 20)}")
    ratings = {name: [_whole_number(row, f"{name}_{side}", 5) for side in "ab"] for name in sheet.criteria}
    return Mark.model_validate(
        {"a_is": _VERDICT_SPELLINGS[row["a_is"].lower()], "ratings": ratings, "comment": row.get("note", "")}
    )


def _whole_number(row: dict[str, str], column: str, most: int) -> int:
    value = row[key_of(column)].removesuffix(".0")
    if not value.isdecimal() or not 1 <= int(value) <= most:
        raise ValueError(f"{column} must be a whole number from 1 to {most}, not {excerpt(value, 20)}")
    return int(value)


def _read_rows(file: Path, needed: list[str]) -> list[tuple[int, dict[str, str]]]:
    """Return the rows below the header, each as its number and its cells by column key. Missing cells are empty."""
    try:
        header, table = _read_table(file, set(map(key_of, needed)))
    except (Damaged, csv.Error) as error:
        raise BadInput(f"{file.name} cannot be read as a sheet: {getattr(error, 'cause', error)}") from None
    names = header.keys if header else []
    if absent := [name for name in needed if key_of(name) not in names]:
        raise BadInput(f'{file.name} has no column "{absent[0]}" in its header; is it this review\'s sheet?')
    below = [(line, cells) for line, cells in table if header and line > header.line]
    return [(n, dict.fromkeys(names, "") | dict(zip(names, map(str.strip, row), strict=False))) for n, row in below]


def _read_table(file: Path, known: set[str]) -> tuple[Header | None, list[tuple[int, list[str]]]]:
    """Return the header and rows of a CSV file, or of a workbook's first sheet that has all the `known` columns."""
    raw = limits.read_bytes(file, limits.GENERATED)
    if is_workbook(file):
        with sheets_of(file) as sheets:
            found = [sheet_table(rows, known) for rows in sheets.values()]
            header, table = max(found, key=lambda pair: bool(pair[0] and known <= set(pair[0].keys)))
            return header, list(table)
    text, guessed = decode_spreadsheet_export(raw)
    header, table = lenient_table(text, known)
    rows = list(table)
    if guessed and header and "note" in header.keys:
        note = header.keys.index("note")  # The only free text that is kept. Every other cell is checked or ignored.
        if doubtful := [str(number) for number, cells in rows if not "".join(cells[note : note + 1]).isascii()]:
            logging.getLogger(__name__).warning(
                f"warning: {printable(file.name)} is not UTF-8 and was read as cp1252, so notes may have wrong "
                f'characters (row {some_of(doubtful, 5)}); if they do, save it as "CSV UTF-8" and import it again'
            )
    return header, rows
