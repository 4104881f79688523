"""Helpers that format text for messages and reports."""

import difflib
import unicodedata
from collections.abc import Iterable, Sequence


def count(number: int, noun: str) -> str:
    """Write a number with its noun, such as "1 row" or "1,200 rows"."""
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


def signed(change: float, low: float, high: float) -> str:
    """Write a change with its interval, such as "+0.120 (+0.050 to +0.190)"."""
    return f"{change:+.3f} ({low:+.3f} to {high:+.3f})"


def some_of(items: Iterable[str], most: int = 3) -> str:
    """Join the first few items with commas, and add a count of the rest."""
    listed = list(items)
    return ", ".join(listed[:most]) + (f" and {len(listed) - most} more" if len(listed) > most else "")


def table_lines(rows: Iterable[Sequence[object]], headers: Sequence[str] = (), *, align: str = "") -> list[str]:
    """Lay out rows in columns. `align` has "<" or ">" for each of the first columns; the rest are aligned left."""
    from tabulate import tabulate  # Most commands print no table, and should not wait for this import.

    cells = [[str(cell) for cell in row] for row in rows]
    if not cells:
        return []
    sides = ["right" if side == ">" else "left" for side in align]
    text: str = tabulate(cells, headers, tablefmt="plain", disable_numparse=True, colalign=sides)
    return text.split("\n")


def nearest(word: str, known: Iterable[str]) -> str:
    """Return a "did you mean" clause to append to a message, or "" if no known word is close."""
    by_lower = {name.lower(): name for name in known}
    close = difflib.get_close_matches(word.lower(), by_lower, n=1, cutoff=0.6)
    return f'; did you mean "{by_lower[close[0]]}"?' if close else ""


def printable(text: str) -> str:
    """Escape control characters other than line breaks, so that the text cannot drive a terminal or break XML."""
    return "".join(
        ascii(char)[1:-1]
        if (char != "\n" and unicodedata.category(char) in {"Cc", "Cf", "Cs", "Zl", "Zp"}) or char in "\ufffe\uffff"
        else char
        for char in text
    )


def excerpt(text: str, width: int = 100) -> str:
    """Quote untrusted text on one line, escaped and cut to `width` characters."""
    line = printable(text).replace("\n", "\\n")
    return f'"{line}"' if len(line) <= width else f'"{line[: width - 3]}..."'


def inert(text: str) -> str:
    """Put an apostrophe before a cell that begins like a formula, so that a spreadsheet does not run it."""
    return f"'{text}" if unicodedata.normalize("NFKC", text).lstrip().startswith(tuple("=+-@")) else text
