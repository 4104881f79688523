"""Read training data and cohorts as rows, from any supported kind of file or from the Hub."""

import lzma
import os
import re
import zlib
from collections import Counter
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import TextIO

from pytest_qlora.core.errors import BadInput
from pytest_qlora.core.limits import refuse_larger
from pytest_qlora.core.recipe.sources import RowSource
from pytest_qlora.core.rows import Row, key_of
from pytest_qlora.core.text import excerpt, some_of
from pytest_qlora.data.reading.arrow_records import hub_records, hub_reference, parquet_records
from pytest_qlora.data.reading.formats import known_columns, to_row, unknown_columns, unread_columns, unread_note
from pytest_qlora.data.reading.json_records import json_records, json_splits, split_records
from pytest_qlora.data.reading.records import MOST_BYTES, Damaged, Records
from pytest_qlora.data.reading.table_records import Cells, Header, find_header, sheet_table, table_records, text_table
from pytest_qlora.data.reading.text_files import open_text
from pytest_qlora.data.reading.workbook import is_workbook, sheets_of

_READ_ERRORS = (OSError, EOFError, zlib.error, lzma.LZMAError)
_MOST_UNREAD_COLUMNS = 20
_JSON_START = re.compile(r"""[\s\ufeff]*(?:\{\s*["'}]|\[\s*[\[\]{"])""")


def read_rows(location: str, root: Path, source: RowSource) -> list[Row]:
    """Every row at `location`, a path relative to `root` or a Hub data set; BadInput names the first damaged line."""
    return list(Reader(location, root, source))


def locate_rows(location: str, root: Path) -> tuple[Path, str | None]:
    """Split a location such as `data.json:train` into the file's path and the name of a split or sheet, if any."""
    file, _, part = location.rpartition(":")
    whole, before = (root / os.path.expanduser(name) for name in (location, file))
    return (before, part) if file and not os.path.exists(whole) and os.path.isfile(before) else (whole, None)


class Reader:
    """Iterate over a file's rows one at a time. Afterwards, the attributes say what was read and what was left out."""

    def __init__(self, location: str, root: Path, source: RowSource) -> None:
        self.location, self.root, self.source = location, root, source
        self.path, self.part = locate_rows(location, root)
        self.formats: Counter[str] = Counter()
        """How many rows there were of each format."""
        self.skipped: Counter[str] = Counter()
        """How many non-blank lines were skipped for each reason."""
        self.unread_columns: list[str] = []
        """Columns that were not read, although their names suggest that they hold part of a prompt or an answer."""
        self._unit = "line"
        """What a position in the file is called in messages: "line" or "row"."""

    @property
    def unread_note(self) -> str | None:
        return unread_note(self.location, self.unread_columns) if self.unread_columns else None

    def __iter__(self) -> Iterator[Row]:
        self.formats.clear()
        self.skipped.clear()
        try:
            for line, record in self._records():
                try:
                    row, name = to_row(record, line, self.source)
                    unread = unread_columns(row, name)
                except ValueError as error:
                    raise Damaged(line, str(error)) from None
                if unread and len(self.unread_columns) < _MOST_UNREAD_COLUMNS:
                    self.unread_columns = list(dict.fromkeys([*self.unread_columns, *unread]))
                self.formats[name] += 1
                yield row
        except Damaged as error:
            where = f", {self._unit} {error.line}" if error.line else ""
            raise BadInput(f"{self.location}{where}: {error.cause}{self._split_advice()}") from None
        except _READ_ERRORS as error:
            raise BadInput(f"cannot read {self.location}: {getattr(error, 'strerror', None) or error}") from None
        if not self.formats:
            raise BadInput(f"{self.location} has no rows")

    def _split_advice(self) -> str:
        """Advice to add to an error if the file looks like a JSON object of splits and none was chosen."""
        with suppress(Damaged, *_READ_ERRORS):
            if self.part is None and self._unit == "line" and self.path.is_file():
                with open_text(self.path, self.source.encoding) as stream:
                    names = [name for name, _ in json_splits(stream)]
                if names and known_columns(self.source).isdisjoint(map(key_of, names)):
                    listed = some_of(map(excerpt, names), 8)
                    return f"; or, if {listed} are splits, choose one, as in {self.location}:{names[0]}"
        return ""

    def _records(self) -> Records:
        if not self.path.exists():
            if (reference := hub_reference(self.location, self.root)) is None:
                raise BadInput(f"no such file: {self.location}")
            self._unit = "row"
            return hub_records(reference)
        if not self.path.is_file():
            raise Damaged(None, "it is a folder; name one file" if self.path.is_dir() else "it is not a plain file")
        refuse_larger(self.path, MOST_BYTES)
        with self.path.open("rb") as file:
            is_parquet = file.read(4) == b"PAR1"
        if is_parquet and self.part is not None:
            raise Damaged(None, "a Parquet file has no splits")
        if is_parquet or is_workbook(self.path):
            self._unit = "row"
            return parquet_records(self.path) if is_parquet else self._sheet_records()
        return self._text_file_records()

    def _text_file_records(self) -> Records:
        with open_text(self.path, self.source.encoding) as stream:
            records = self._table_or_json_records(stream) if self.part is None else split_records(stream, self.part)
            for number, record in enumerate(records):
                if not number % 256:  # A compressed file shows its true size only as it is read.
                    refuse_larger(self.path, MOST_BYTES, stream.buffer.tell())
                yield record

    def _table_or_json_records(self, stream: TextIO) -> Records:
        head = stream.read(2**16)
        header = None if _JSON_START.match(head) else find_header(stream, known_columns(self.source))
        if header and self._has_known_column(header):
            return self._table_records(text_table(stream, header), header)
        # No known column was found. Report that, unless the content or the extension suggests damaged JSON.
        if header and not re.search(r"^[^\S\n]*[\[{]", head, re.MULTILINE) and "json" not in self.path.suffix.lower():
            raise self._unknown_header_error(header)
        stream.seek(0)
        return json_records(stream)

    def _sheet_records(self) -> Records:
        with sheets_of(self.path) as sheets:
            if self.part not in (None, *sheets):
                raise Damaged(None, f"it has no such sheet, only {some_of(map(excerpt, sheets), 8)}")
            known = known_columns(self.source)
            tables = {name: sheet_table(rows, known) for name, rows in sheets.items() if self.part in (None, name)}
            filled = {name: (table, header) for name, (header, table) in tables.items() if header}
            usable = [name for name, (_, header) in filled.items() if self._has_known_column(header)]
            if len(usable) > 1:
                listed = some_of(map(excerpt, usable), 8)
                raise Damaged(None, f"the sheets {listed} hold rows; choose one, as in {self.location}:{usable[0]}")
            if filled and not usable:
                raise self._unknown_header_error(next(iter(filled.values()))[1])
            yield from self._table_records(*filled[usable[0]]) if usable else ()

    def _has_known_column(self, header: Header) -> bool:
        return not known_columns(self.source).isdisjoint(header.keys)

    def _table_records(self, table: Cells, header: Header) -> Records:
        return table_records(table, header, lambda reason: self.skipped.update([reason]))

    def _unknown_header_error(self, header: Header) -> Damaged:
        if self.source.columns is None:
            return Damaged(header.line, unknown_columns(header.names))
        both = (sorted(known_columns(self.source)), header.names)
        wanted, found = (some_of((excerpt(name, 30) for name in names), 8) for names in both)
        return Damaged(header.line, f"none of the mapped columns ({wanted}) is in the header ({found})")
