"""Read tables: CSV, TSV and the sheets of a workbook, as spreadsheets save them and as people type them.

The `csv` module splits the cells. The header and the separator are found by the column names that the caller expects,
because `csv.Sniffer` fails on a title above the header and on a table with one column.
"""

import csv
import io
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
"""A separator that text does not hold, for tables with one column."""
_HEADER_WITHIN = 50
"""The header must be among this many first lines."""
_RULED_LINE = re.compile(r"\s*(?:[-=_]{3,})?\s*")

Cells = Iterator[tuple[int, list[str]]]
"""The rows of a table, each as its line number and its cells."""


@dataclass(frozen=True)
class Header:
    line: int
    separator: str
    """Empty for a sheet of a workbook."""
    cells: list[str]

    @property
    def names(self) -> list[str]:
        """The column names, without the spaces and quotes around them."""
        return [cell.strip().strip('"') for cell in self.cells]

    @property
    def keys(self) -> list[str]:
        """The column names in the form used for look-ups, which ignores case and spacing."""
        return [key_of(name) for name in self.names]

    @property
    def is_padded(self) -> bool:
        """Whether there are spaces around the separators, as in `prompt, completion`."""
        return bool(self.separator) and any(cell != cell.strip() for cell in self.cells)


def _lines(stream: TextIO) -> Iterator[str]:
    """The lines from the start of the file. One that is over the limit is refused before it is read whole."""
    stream.seek(0)
    number = 0
    while line := stream.readline(MOST_CHARACTERS + 2):
        number += 1
        if len(line) > MOST_CHARACTERS + 1:
            raise Damaged(number, TOO_LONG)
        yield line


def find_header(stream: TextIO, known: set[str]) -> Header | None:
    """Try each separator on each of the first lines, and return the likeliest header. `known` holds column keys."""
    headers = []
    for number, line in enumerate(islice(_lines(stream), _HEADER_WITHIN), start=1):
        for separator in _SEPARATORS if len(line) < 2**16 and line.strip() else ():
            with suppress(csv.Error):
                headers.append(Header(number, separator, next(csv.reader([line], delimiter=separator))))
    return _likeliest(headers, known)


def sheet_table(rows: Iterator[list[str]], known: set[str]) -> tuple[Header | None, Cells]:
    """The header and all rows of a workbook's sheet. Short rows are filled up, as a sheet omits empty last cells."""
    early = list(islice(rows, _HEADER_WITHIN))
    header = _likeliest((Header(n, "", cells) for n, cells in enumerate(early, start=1) if any(cells)), known)
    width = len(header.cells) if header else 0
    return header, enumerate((cells + [""] * (width - len(cells)) for cells in chain(early, rows)), start=1)


def lenient_table(text: str, known: set[str]) -> tuple[Header | None, Cells]:
    """The header of a CSV text and the rows below it, forgiving stray quotes. For callers that check every cell.

    Rows are numbered as a spreadsheet shows them, so a cell with line breaks counts once.
    """
    stream = io.StringIO(text, newline=None)
    if (header := find_header(stream, known)) is None:
        return None, iter(())
    csv.field_size_limit(max(csv.field_size_limit(), len(text)))
    stream.seek(0)
    rows = csv.reader(islice(stream, header.line, None), delimiter=header.separator)
    return header, enumerate(rows, start=header.line + 1)


def _likeliest(headers: Iterable[Header], known: set[str]) -> Header | None:
    """The candidate with the most known columns. Ties go to the earliest line, then to the most cells."""
    return max(headers, key=lambda h: (len(known.intersection(h.keys)), -h.line, len(h.cells)), default=None)


def text_table(stream: TextIO, header: Header) -> Cells:
    """Stream the rows of a CSV or TSV file, above and below its header. Excel's `sep=;` line counts as blank."""
    for number, text in enumerate(islice(_lines(stream), header.line - 1), start=1):
        yield number, [] if text.lower().startswith("sep=") else text.split(header.separator)
    yield from _rows_below_header(stream, header, quoting=_uses_quoting(stream, header))


def table_records(table: Cells, header: Header, skip: Callable[[str], None]) -> Records:
    """Turn rows into records keyed by column name. Call `skip` with the reason for each non-blank line left out."""
    names = header.names
    if twice := [key for key, times in Counter(header.keys).items() if key and times > 1]:
        raise Damaged(header.line, f"two columns are called {excerpt(twice[0], 40)}")
    width = max(index for index, name in enumerate(names) if name) + 1
    unnamed = [index for index in range(width) if not names[index]]
    keys = header.keys[:width]

    padded, blank = header.is_padded, 0
    for line, cells in table:
        blank = 0 if any(cell.strip() for cell in cells) else blank + 1
        if blank > MOST_BLANK_LINES:
            raise Damaged(line - blank, TOO_BLANK)
        if blank or line == header.line:
            continue
        if line < header.line:
            skip("above the header")
        elif len(cells) > 1 and all(map(_RULED_LINE.fullmatch, cells)):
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


def _uses_quoting(stream: TextIO, header: Header) -> bool:
    """False for a TSV file in which quotes are ordinary text, as a cell such as `"Hi," she said` reveals."""
    if header.separator == "\t" and not any('"' in cell for cell in header.cells):
        try:
            for _ in _rows_below_header(stream, header, quoting=True):
                pass
        except Damaged as error:
            return "closing quote" not in error.cause
    return True


def _joins_rows(cells: list[str], header: Header, endings: set[str]) -> bool:
    """Whether a quoted cell spans lines that each look like a whole row, which is what a stray quote causes.

    `endings` holds the last cells of earlier rows. In labelled data they repeat, so they show where a row ends.
    """
    lines = [line.split(header.separator) for line in header.separator.join(cells).split("\n")]
    whole = len(cells) > 1 and all(len(line) >= len(cells) and line[0] and line[-1] for line in lines)
    return whole and (lines[0][-1] in endings or (header.separator == "\t" and {*map(len, lines)} == {len(cells)}))


def _rows_below_header(stream: TextIO, header: Header, *, quoting: bool) -> Cells:
    """The rows below the header, each with the line that it starts on. Faulty quotes raise Damaged."""
    padded = header.is_padded
    csv.field_size_limit(max(csv.field_size_limit(), MOST_CHARACTERS))
    lines: Iterator[str] = islice(_lines(stream), header.line, None)
    if padded:  # A strict reader would refuse spaces after a line's closing quote.
        lines = (line.rstrip(" \n") + "\n" if line.rstrip(" \n").endswith('"') else line for line in lines)
    reader = csv.reader(
        lines,
        # With one column, a comma is only text.
        delimiter=header.separator if len(header.cells) > 1 else _NO_SEPARATOR,
        quoting=csv.QUOTE_MINIMAL if quoting else csv.QUOTE_NONE,
        skipinitialspace=padded,
        strict=True,
    )
    start, endings = header.line + 1, set[str]()
    try:
        for cells in reader:
            if (end := header.line + reader.line_num) > start and _joins_rows(cells, header, endings):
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
