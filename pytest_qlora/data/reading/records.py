"""What every kind of file is read into, and the limits on it."""

from collections.abc import Iterator
from typing import Any

from pytest_qlora.core.units import GiB

MOST_CHARACTERS = 16 * 2**20
"""Of one row. A million tokens of English are about a quarter of this."""
MOST_DEPTH = 64
MOST_BYTES = 64 * GiB
"""Of a file, once unpacked."""
MOST_BLANK_LINES = 2**21
"""In a row. A spreadsheet may save every one of its million lines."""
TOO_BLANK = "it goes on with nothing but blank lines and spaces"
TOO_LONG = f"the row is over the limit of {MOST_CHARACTERS:,} characters"
TOO_DEEP = f"the row is nested deeper than the limit of {MOST_DEPTH} levels"

Records = Iterator[tuple[int, Any]]
"""Each record with the line that it starts on; where there are no lines, its number."""


class Damaged(Exception):
    """The reader adds the file's name."""

    def __init__(self, line: int | None, cause: str) -> None:
        self.line, self.cause = line, cause
