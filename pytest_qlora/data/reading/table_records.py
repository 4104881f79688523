"""Records from CSV, TSV and sheets, as spreadsheets and people save them."""

import csv
import re
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from itertools import chain, islice
from typing import TextIO

from pytest_qlora.core.rows import key_of
from pytest_qlora.core.text import count, excerpt
from pytest_qlora.data.reading.records import MOST_BLANK_LINES, MOST_CHARACTERS, TOO_BLANK, TOO_LONG, Damaged, Records

_SEPARATORS = (",", ";", "\t", "|")
_NO_SEPARATOR = "\x1f"
_HEADER_WITHIN = 50
_RULE = re.compile(r"\s*(?:[-=_]{3,})?\s*")

Cells = Iterator[tuple[int, list[str]]]
"""Each row's line and cells."""


@dataclass(frozen=True)
class Header:
    line: int
    separator: str
    cells: list[str]

    @property
    def is_padded(self) -> bool:
        return bool(self.separator) and any(cell != cell.strip() for cell in self.cells)


def _lines(stream: TextIO) -> Iterator[str]:
    number = 0
    while line := stream.readline(MOST_CHARACTERS + 2):
        number += 1
        if len(line) > MOST_CHARACTERS + 1:
            raise Damaged(number, TOO_LONG)
        yield line


def find_header(stream: TextIO, known: set[str]) -> Header | None:
    """The early line with the most `known` names; failing that, the first with the most cells."""
    stream.seek(0)
    headers = []
    for number, line in enumerate(islice(_lines(stream), _HEADER_WITHIN), start=1):
        for separator in _SEPARATORS if len(line) < 2**16 and line.strip() else ():
            with suppress(csv.Error):
                headers.append(Header(number, separator, next(csv.reader([line], delimiter=separator))))

    return _likeliest(headers, known)


def sheet_table(rows: Iterator[list[str]], known: set[str]) -> tuple[Header | None, Cells]:
    """The same for a workbook's sheet, with all of its rows. A sheet leaves out the empty cells at a row's end."""
    early = list(islice(rows, _HEADER_WITHIN))
    header = _likeliest((Header(n, "", cells) for n, cells in enumerate(early, start=1) if any(cells)), known)
    width = len(header.cells) if header else 0
    return header, enumerate((cells + [""] * (width - len(cells)) for cells in chain(early, rows)), start=1)


def _likeliest(headers: Iterable[Header], known: set[str]) -> Header | None:
    def rank(header: Header) -> tuple[int, int, int]:
        return len(known & {_key(cell) for cell in header.cells}), -header.line, len(header.cells)

    return max(headers, key=rank, default=None)


def _key(cell: str) -> str:
    return key_of(cell.strip().strip('"'))


def names_of(header: Header) -> list[str]:
    return [cell.strip().strip('"') for cell in header.cells]


def text_table(stream: TextIO, header: Header) -> Cells:
    stream.seek(0)
    for number, text in enumerate(islice(_lines(stream), header.line - 1), start=1):
        yield number, [] if text.lower().startswith("sep=") else text.split(header.separator)
    yield from _cells(stream, header, _quoting(stream, header))


def table_records(table: Cells, header: Header, skip: Callable[[str], None]) -> Records:
    """`skip` is told why each line that holds something is no row."""
    names = names_of(header)
    if twice := [key for key, times in Counter(map(key_of, names)).items() if key and times > 1]:
        raise Damaged(header.line, f"two columns are called {excerpt(twice[0], 40)}")
    width = max(index for index, name in enumerate(names) if name) + 1
    unnamed = [index for index in range(width) if not names[index]]
    keys = [key_of(name) for name in names[:width]]

    padded, blank = header.is_padded, 0
    for line, cells in table:
        blank = 0 if any(cell.strip() for cell in cells) else blank + 1
        if blank > MOST_BLANK_LINES:
            raise Damaged(line - blank, TOO_BLANK)
        if blank or line == header.line:
            continue
        if line < header.line:
            skip("above the header")
        elif len(cells) > 1 and all(map(_RULE.fullmatch, cells)):
            skip("only a rule")
        elif len(cells) < width or any(cell.strip() for cell in cells[width:]):
            fix = f"put quotes around text that holds {header.separator!r}" if header.separator else "name each column"
            fix = fix if len(cells) > width else "is it cut short?"
            raise Damaged(line, f"{count(len(cells), 'cell')}, but the header on line {header.line} has {width}; {fix}")
        elif (
            width > 1 and len(cells[0]) < 200 and key_of(cells[0]) == keys[0] and [*map(key_of, cells[:width])] == keys
        ):
            skip("the header again")
        else:
            values = [cell.strip() for cell in cells] if padded else cells
            record = dict(zip(names[:width], values, strict=False))
            if unnamed:
                del record[""]
                record |= {f"column {index + 1}": values[index] for index in unnamed if values[index]}
            yield line, record


def _quoting(stream: TextIO, header: Header) -> bool:
    """Many programs write TSV with no quoting at all, which shows in a cell such as `"Hi," she said`."""
    if header.separator == "\t" and not any('"' in cell for cell in header.cells):
        try:
            for _ in _cells(stream, header, True):
                pass
        except Damaged as error:
            return "closing quote" not in error.cause
    return True


def _swallows_rows(cells: list[str], header: Header, endings: set[str]) -> bool:
    """Whether a quoted cell runs over lines that each look like a whole row, as after a stray quote."""
    lines = [line.split(header.separator) for line in header.separator.join(cells).split("\n")]
    whole = len(cells) > 1 and all(len(line) >= len(cells) and line[0] and line[-1] for line in lines)
    return whole and (lines[0][-1] in endings or (header.separator == "\t" and {*map(len, lines)} == {len(cells)}))


def _cells(stream: TextIO, header: Header, quoting: bool) -> Cells:
    padded = header.is_padded
    csv.field_size_limit(max(csv.field_size_limit(), MOST_CHARACTERS))
    stream.seek(0)
    lines = islice(_lines(stream), header.line, None)
    reader = csv.reader(
        (line.rstrip(" \n") + "\n" if line.rstrip(" \n").endswith('"') else line for line in lines)
        if padded
        else lines,
        # With one column, a comma is only text.
        delimiter=header.separator if len(header.cells) > 1 else _NO_SEPARATOR,
        quoting=csv.QUOTE_MINIMAL if quoting else csv.QUOTE_NONE,
        skipinitialspace=padded,
        strict=True,
    )
    start, endings = header.line + 1, set[str]()
    try:
        for cells in reader:
            if (end := header.line + reader.line_num) > start and _swallows_rows(cells, header, endings):
                cause = f"a quote opens here and closes on line {end}, which would join rows into one"
                raise Damaged(start, f'{cause}; put such a cell in quotes, and write each quote in it as ""')
            if cells and len(cells[-1]) < 64 and len(endings) < 1000:
                endings.add(cells[-1])
            yield start, cells
            start = end + 1
    except csv.Error as error:
        if "field limit" in str(error):
            raise Damaged(start, f"{TOO_LONG}; is a quote never closed?") from None
        if "end of data" in str(error):
            raise Damaged(start, "a quote opens here and is never closed; is the file cut short?") from None
        raise Damaged(start, 'text follows a closing quote; inside a quoted cell, write a quote as ""') from None
