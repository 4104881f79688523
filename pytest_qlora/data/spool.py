"""The rows of a file that is being split, kept on disk in the form in which they will be written."""

import json
import tempfile
from array import array
from collections.abc import Iterable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import Self

from pytest_qlora.core.recipe.sources import RowSource
from pytest_qlora.core.rows import Row
from pytest_qlora.data.personal import mask_record
from pytest_qlora.data.reading.formats import to_row
from pytest_qlora.data.repeats import identity_of
from pytest_qlora.data.writing import line_of, with_its_columns


class Spool:
    def __init__(self, out: Path, source: RowSource, *, mask: bool, drop_duplicates: bool) -> None:
        self._out, self._source, self._mask, self._drop_duplicates = out, source, mask, drop_duplicates
        self._starts = array("q")
        self.masked = self.dropped = 0

    def __enter__(self) -> Self:
        # It has no name, so not even a kill leaves it. It lies on the output's disk, since /tmp may be memory.
        near = next(folder for folder in (self._out, *self._out.absolute().parents) if folder.exists())
        self._file = tempfile.TemporaryFile(dir=near)
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        with suppress(OSError):  # On a full disk, closing fails on what is still buffered.
            self._file.close()
        if isinstance(error, OSError) and error.filename is None:
            error.filename = str(self._out)

    def keep(self, rows: Iterable[Row]) -> Iterator[Row]:
        """The rows that stay. They are masked first, since two may differ in nothing else."""
        seen: set[int] = set()
        for row in rows:
            line = line_of(record := with_its_columns(row, self._source))
            if self._mask and (masked := line_of(mask_record(record))) != line:
                self.masked, line = self.masked + 1, masked
                row = row.model_copy(update={key: mask_record(getattr(row, key)) for key in ("messages", "tools")})
            if self._drop_duplicates:
                if (identity := identity_of(row)) in seen:
                    self.dropped += 1
                    continue
                seen.add(identity)
            self._starts.append(self._file.tell())
            self._file.write(line)
            yield row

    def lines(self, indices: Iterable[int]) -> Iterator[bytes]:
        for index in indices:
            self._file.seek(self._starts[index])
            yield self._file.readline()

    def rows(self) -> Iterator[Row]:
        for line in self.lines(range(len(self._starts))):
            yield to_row(json.loads(line), 0, RowSource())[0]
