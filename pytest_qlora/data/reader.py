"""The one reader of training data and cohorts."""

import re
import zlib
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import TextIO

from pytest_qlora.core.errors import BadInput
from pytest_qlora.core.recipe.sources import RowSource
from pytest_qlora.core.rows import Row
from pytest_qlora.core.text import excerpt, some_of
from pytest_qlora.data.reading.arrow_records import hub_records, hub_reference, parquet_records
from pytest_qlora.data.reading.decoding import encoding_of, open_text, undecodable
from pytest_qlora.data.reading.formats import known_columns, to_row, unknown_columns
from pytest_qlora.data.reading.json_records import json_records
from pytest_qlora.data.reading.records import Damaged, Records, key_of
from pytest_qlora.data.reading.table_records import find_header, names_of, table_records

_JSON_START = re.compile(r"""[\s\ufeff]*(?:\{\s*["'}]|\[\s*[\[\]{"])""")


def read_rows(location: str, root: Path, source: RowSource) -> list[Row]:
    """Every row at `location`, a path relative to `root` or a Hub data set; BadInput names the first damaged line."""
    return list(Reader(location, root, source))


class Reader:
    """Rows one at a time, and an account of the file once they have all been read."""

    def __init__(self, location: str, root: Path, source: RowSource) -> None:
        self.location, self.root, self.source = location, root, source
        self.path = root / Path(location).expanduser()
        self.formats: Counter[str] = Counter()
        """Rows by the name of their format."""
        self.skipped: Counter[str] = Counter()
        """Lines that are neither blank nor a row, by the reason."""
        self.unread_columns: list[str] = []
        """Those beside a text column, where they may be answers that nobody has mapped."""
        self._unit = "line"

    def __iter__(self) -> Iterator[Row]:
        self.formats.clear()
        self.skipped.clear()
        try:
            for line, record in self._records():
                try:
                    row, name = to_row(record, line, self.source)
                except ValueError as error:
                    raise Damaged(line, str(error)) from None
                if name == "text" and not self.formats[name]:
                    self.unread_columns = [column for column in row.columns if key_of(column) != "text"]
                self.formats[name] += 1
                yield row
        except Damaged as error:
            where = f", {self._unit} {error.line}" if error.line else ""
            raise BadInput(f"{self.location}{where}: {error.cause}") from None
        except (OSError, EOFError, zlib.error) as error:
            raise BadInput(f"cannot read {self.location}: {getattr(error, 'strerror', None) or error}") from None
        if not self.formats:
            raise BadInput(f"{self.location} has no rows")

    def _records(self) -> Records:
        if not self.path.exists():
            if (reference := hub_reference(self.location, self.root)) is None:
                raise BadInput(f"no such file: {self.location}")
            self._unit = "row"
            yield from hub_records(reference)
            return
        if not self.path.is_file():
            raise Damaged(None, "it is a folder; name one file" if self.path.is_dir() else "it is not a plain file")
        with self.path.open("rb") as file:
            is_parquet = file.read(4) == b"PAR1"
        if is_parquet:
            self._unit = "row"
            yield from parquet_records(self.path)
            return
        encoding = encoding_of(self.path, self.source.encoding)
        try:
            with open_text(self.path, encoding) as stream:
                yield from self._text_records(stream)
        except UnicodeError:
            raise undecodable(self.path, encoding) from None

    def _text_records(self, stream: TextIO) -> Records:
        head = stream.read(2**16)
        known = known_columns(self.source)
        header = None if _JSON_START.match(head) else find_header(stream, known)
        if header and not known.isdisjoint(map(key_of, names_of(header))):
            return table_records(stream, header, lambda reason: self.skipped.update([reason]))
        # What is neither is reported as the one that it resembles more.
        if header and not re.search(r"^\s*[\[{]", head, re.MULTILINE) and "json" not in self.path.suffix.lower():
            if self.source.columns is None:
                raise Damaged(header.line, unknown_columns(names_of(header)))
            wanted, found = (some_of((excerpt(n, 30) for n in names), 8) for names in (sorted(known), names_of(header)))
            raise Damaged(header.line, f"none of the mapped columns ({wanted}) is in the header ({found})")
        stream.seek(0)
        return json_records(stream)
