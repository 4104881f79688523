"""A review sheet as CSV, and the verdicts in one that comes back."""

import csv
import io
import unicodedata
from pathlib import Path

from pytest_qlora.core.errors import BadInput
from pytest_qlora.core.evidence.preference import Mark, Marks, Sheet
from pytest_qlora.core.files import decode_text
from pytest_qlora.core.text import count, excerpt
from pytest_qlora.report.tabular import inert

_A_IS = {"better": "better", "tie": "tie", "worse": "worse", "a": "better", "b": "worse"}
_PROBLEMS_SHOWN = 10


def rating_columns(sheet: Sheet) -> list[str]:
    return [f"{name}_{side}" for name in sheet.criteria for side in "ab"]


def visible(text: str) -> str:
    """With control characters and direction overrides escaped. Joiners stay: emoji and Persian need them."""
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
    return "\ufeff" + out.getvalue()  # Excel reads UTF-8 only after this mark.


def read_marks(file: Path, sheet: Sheet) -> Marks:
    """BadInput lists every row that cannot be used. A row left blank has no verdict yet."""
    marks: dict[int, Mark] = {}
    problems = []
    for line, row in enumerate(_rows(file, ["sheet", "item", "a_is", *rating_columns(sheet)]), start=2):
        if not any(row.values()):
            continue
        if row["sheet"] != sheet.id:
            raise BadInput(
                f"review.other_adapter: {file.name}, row {line}, is from sheet {excerpt(row['sheet'], 20)}, which was "
                f'made for another adapter or other prompts; this adapter\'s sheet is "{sheet.id}"'
            )
        try:
            number = _whole(row, "item", len(sheet.items))
            if number in marks:
                raise ValueError(f"item {number} is there twice")
            if any(row[column.casefold()] for column in ("a_is", *rating_columns(sheet))):
                marks[number] = _mark(row, sheet)
        except ValueError as error:
            problems.append(f"\n  row {line}: {error}")
    if problems:
        shown = problems[:_PROBLEMS_SHOWN] + ["\n  ..."] * (len(problems) > _PROBLEMS_SHOWN)
        raise BadInput(f"{file.name} has {count(len(problems), 'problem')}, and was not imported:{''.join(shown)}")
    if not marks:
        raise BadInput(f"{file.name} has no verdicts; fill in a_is with better, tie or worse")
    return Marks(sheet=sheet.id, items=dict(sorted(marks.items())))


def _mark(row: dict[str, str], sheet: Sheet) -> Mark:
    if row["a_is"].lower() not in _A_IS:
        raise ValueError(f"a_is must be better, tie or worse, not {excerpt(row['a_is'], 20)}")
    ratings = {name: [_whole(row, f"{name}_{side}", 5) for side in "ab"] for name in sheet.criteria}
    return Mark.model_validate({"a_is": _A_IS[row["a_is"].lower()], "ratings": ratings, "comment": row.get("note", "")})


def _whole(row: dict[str, str], column: str, most: int) -> int:
    value = row[column.casefold()].removesuffix(".0")
    if not value.isdecimal() or not 1 <= int(value) <= most:
        raise ValueError(f"{column} must be a whole number from 1 to {most}, not {excerpt(value, 20)}")
    return int(value)


def _rows(file: Path, needed: list[str]) -> list[dict[str, str]]:
    """Takes what spreadsheets save: any of their encodings, and commas, semicolons or tabs."""
    try:
        raw = file.read_bytes()
    except OSError as error:
        raise BadInput(f"cannot read {file}: {error.strerror}") from None
    if raw.startswith(b"PK\x03\x04"):
        raise BadInput(f"{file.name} is a workbook; save it as CSV")
    try:
        text = decode_text(raw)
    except UnicodeDecodeError:
        text = raw.decode("cp1252", errors="replace")
    csv.field_size_limit(max(csv.field_size_limit(), len(text)))
    try:
        rows = list(csv.reader(io.StringIO(text, newline=""), delimiter=max(",;\t", key=text.partition("\n")[0].count)))
    except csv.Error as error:
        raise BadInput(f"{file.name} is not CSV: {error}") from None
    header = [name.strip().casefold() for name in rows[0]] if rows else []
    if absent := [name for name in needed if name.casefold() not in header]:
        raise BadInput(f'{file.name} has no column "{absent[0]}"; is it this review\'s sheet?')
    return [dict.fromkeys(header, "") | dict(zip(header, map(str.strip, row), strict=False)) for row in rows[1:]]
