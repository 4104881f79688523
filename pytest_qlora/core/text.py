"""Wording shared by messages."""

import difflib
import unicodedata
from collections.abc import Iterable, Sequence


def count(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


def signed(change: float, low: float, high: float) -> str:
    return f"{change:+.3f} ({low:+.3f} to {high:+.3f})"


def some_of(items: Iterable[str], most: int = 3) -> str:
    """The first few items, with a count of the rest."""
    listed = list(items)
    return ", ".join(listed[:most]) + (f" and {len(listed) - most} more" if len(listed) > most else "")


def table_lines(rows: Iterable[Sequence[object]], headers: Sequence[str] = (), *, align: str = "") -> list[str]:
    """Rows in aligned columns. `align` has "<" or ">" for each of the first columns; the rest are aligned left."""
    from tabulate import tabulate  # Most commands print no table, and should not wait for this import.

    cells = [[str(cell) for cell in row] for row in rows]
    if not cells:
        return []
    sides = ["right" if side == ">" else "left" for side in align]
    text: str = tabulate(cells, headers, tablefmt="plain", disable_numparse=True, colalign=sides)
    return text.split("\n")


def nearest(word: str, known: Iterable[str]) -> str:
    """A "did you mean" clause to append to a message, or nothing when no known word is close."""
    by_lower = {name.lower(): name for name in known}
    close = difflib.get_close_matches(word.lower(), by_lower, n=1, cutoff=0.6)
    return f'; did you mean "{by_lower[close[0]]}"?' if close else ""


def printable(text: str) -> str:
    """Text with control characters escaped, so that it cannot drive a terminal or break XML. Line breaks stay."""
    return "".join(
        ascii(char)[1:-1]
        if (char != "\n" and unicodedata.category(char) in {"Cc", "Cf", "Cs", "Zl", "Zp"}) or char in "\ufffe\uffff"
        else char
        for char in text
    )


def excerpt(text: str, width: int = 100) -> str:
    """Someone else's text on one quoted line."""
    line = printable(text).replace("\n", "\\n")
    return f'"{line}"' if len(line) <= width else f'"{line[: width - 3]}..."'


def inert(text: str) -> str:
    """A spreadsheet runs a cell that begins like a formula, unless an apostrophe stands before it."""
    return f"'{text}" if unicodedata.normalize("NFKC", text).lstrip().startswith(tuple("=+-@")) else text
