"""What every kind of file is read into, and the limits on it."""

from collections.abc import Iterator
from typing import Any

MOST_CHARACTERS = 16 * 2**20
"""Of one row. A million tokens of English are about a quarter of this."""
MOST_DEPTH = 64
TOO_LONG = f"the row is over the limit of {MOST_CHARACTERS:,} characters"
TOO_DEEP = f"the row is nested deeper than the limit of {MOST_DEPTH} levels"

Records = Iterator[tuple[int, Any]]
"""Each record with the line that it starts on; where there are no lines, its number."""


class Damaged(Exception):
    """The reader adds the file's name."""

    def __init__(self, line: int | None, cause: str) -> None:
        self.line, self.cause = line, cause


def is_too_deep(value: Any) -> bool:
    level = [value]
    for _ in range(MOST_DEPTH + 1):
        nested = [item for item in level if isinstance(item, dict | list)]
        if not nested:
            return False
        level = [child for item in nested for child in (item.values() if isinstance(item, dict) else item)]
    return True


def key_of(name: object) -> str:
    """A column's name without the differences that typing makes."""
    return "_".join(str(name).replace("\ufeff", "").casefold().replace("-", " ").split())
