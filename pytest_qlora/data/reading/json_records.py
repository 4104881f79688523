"""Stream records from JSON Lines, a JSON array, or objects one after another.

The `json` module parses every value. This module only steps from one row to the next and counts lines. Streaming
parsers such as ijson report no lines, refuse NaN and very large integers, and replace a lone surrogate silently.
"""

import json
import re
from collections import Counter
from collections.abc import Iterator
from typing import Any, TextIO

from pytest_qlora.core.limits import is_too_deep
from pytest_qlora.core.text import excerpt, some_of
from pytest_qlora.data.reading.records import (
    MOST_CHARACTERS,
    MOST_DEPTH,
    TOO_BLANK,
    TOO_DEEP,
    TOO_LONG,
    Damaged,
    Records,
)

_BLOCK = 2**18
_SPACE = re.compile(r"[\s\ufeff]*")  # Joining files leaves their byte-order marks between the rows.
_SURROGATE = re.compile(r"\\u[dD][89a-fA-F]")
_WRAPPER = re.compile(r'\{\s*"(?:data|rows|train|examples|instances|items|records)"\s*:\s*(?=\[\s*\{)', re.IGNORECASE)
"""The start of an object that only wraps the list of rows, such as {"data": [...]}."""
_CONVERSATION = re.compile(r'\[\s*\{\s*"(?:role|from)"\s*:')
"""The start of a list of turns, which is one row and not a list of rows."""
_PAIRS = re.compile(r'\[\s*"(?:[^"\\]|\\.)*+"\s*,\s*(?:"(?:[^"\\]|\\.)*+"|[\w.-]+)\s*\]\s*\[')
"""The start of a file of [question, answer] lists, each of which is one row."""


def json_records(stream: TextIO) -> Records:
    """The rows of a file that is not divided into splits."""
    cursor = _Cursor(stream)
    holds_pairs = cursor.peek() and cursor.match(_PAIRS)
    while first := cursor.peek():
        if (wrapper := cursor.match(_WRAPPER)) and not cursor.at_object_with_several_keys():
            cursor.skip(len(wrapper[0]))
            yield from _array_records(cursor)
            if not cursor.take("}"):
                raise Damaged(cursor.line, "more follows the list of rows; keep one list in each file")
        elif first == "[" and not (holds_pairs or cursor.match(_CONVERSATION)):
            yield from _array_records(cursor)
        else:
            line, record = cursor.read_value()
            if not isinstance(record, dict | list):
                raise Damaged(line, f"a row is a JSON object, not {record!r:.40}")
            yield line, record
            cursor.take(",")


def split_records(stream: TextIO, name: str) -> Records:
    """The rows of one split of a file such as {"train": [...], "test": [...]}."""
    names = []
    for key, rows in json_splits(stream):
        if key == name:
            yield from rows
        names.append(key)
    if names.count(name) != 1:
        found = "has it twice" if name in names else f"has {some_of(map(excerpt, names), 8) or 'none'}"
        raise Damaged(None, f"the split {excerpt(name)} is asked for, and the file {found}")


def json_splits(stream: TextIO) -> Iterator[tuple[str, Records]]:
    """The name and rows of each list in a file that is one JSON object. Values that are not lists are skipped."""
    cursor = _Cursor(stream)
    if not cursor.take("{"):
        raise Damaged(None, "it is not one JSON object of splits")
    while not cursor.take("}"):
        key = cursor.read_value()[1] if cursor.peek() == '"' else None
        if key is None or not cursor.take(":"):
            raise Damaged(cursor.line, "not valid JSON: a split's name is missing, or the file is cut short")
        if cursor.peek() == "[":
            yield key, (rows := _array_records(cursor))
            for _ in rows:  # Step over the rows that the caller did not read.
                pass
        else:
            cursor.read_value()
        cursor.take(",")
    if cursor.peek():
        raise Damaged(cursor.line, "more follows the object of splits")


def _array_records(cursor: "_Cursor") -> Records:
    cursor.take("[")
    while not cursor.take("]"):
        if not cursor.peek():
            raise Damaged(cursor.line, "not valid JSON: the file ends before its list of rows does")
        yield cursor.read_value()
        if not cursor.take(",") and cursor.peek() not in ("]", ""):
            raise Damaged(cursor.line, "not valid JSON: a comma is missing between two rows")


def _refuse_repeated_keys(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    if len(record := dict(pairs)) < len(pairs):
        repeated = Counter(key for key, _ in pairs).most_common(1)[0][0]
        raise ValueError(f"the key {excerpt(repeated, 40)} appears twice in one object")
    return record


_DECODER = json.JSONDecoder(object_pairs_hook=_refuse_repeated_keys)


class _Cursor:
    """A position in a stream, with its line number. Only a buffer of text around it is in memory."""

    def __init__(self, stream: TextIO) -> None:
        self._stream, self._text, self._at, self.line = stream, "", 0, 1

    def _read_more(self) -> bool:
        """Drop the text behind the position and at least double the text ahead. False at the end of the file."""
        block = self._stream.read(max(_BLOCK, len(self._text) - self._at))
        self._text, self._at = self._text[self._at :] + block, 0
        return bool(block)

    def skip(self, characters: int) -> None:
        self.line += self._text.count("\n", self._at, self._at + characters)
        self._at += characters

    def peek(self) -> str:
        """Skip spaces and return the next character, or "" at the end of the file."""
        line = self.line
        for _ in range(MOST_CHARACTERS // _BLOCK):
            self.skip(_SPACE.match(self._text, self._at).end() - self._at)  # type: ignore[union-attr]
            if self._at < len(self._text) or not self._read_more():
                return self._text[self._at : self._at + 1]
        raise Damaged(line, TOO_BLANK)

    def take(self, character: str) -> bool:
        """Step over `character` if it comes next, and return whether it did."""
        if found := self.peek() == character:
            self._at += 1
        return found

    def match(self, pattern: re.Pattern[str]) -> re.Match[str] | None:
        if len(self._text) - self._at < 256:
            self._read_more()
        return pattern.match(self._text, self._at)

    def at_object_with_several_keys(self) -> bool:
        """Tell a row that starts with a key such as "items" from a wrapper. What overruns the buffer is a wrapper."""
        if len(self._text) - self._at < _BLOCK:
            self._read_more()
        try:
            return len(json.JSONDecoder().raw_decode(self._text, self._at)[0]) > 1
        except (ValueError, RecursionError):
            return False

    def read_value(self) -> tuple[int, Any]:
        """Parse the next value within the limits on a row. Return the line that it starts on, and the value."""
        line = self.line
        try:
            value, source = self._parse()
            if len(source) > MOST_CHARACTERS:
                raise Damaged(line, TOO_LONG)
            if source.count("[") + source.count("{") > MOST_DEPTH and is_too_deep(value, MOST_DEPTH):
                raise Damaged(line, TOO_DEEP)
            if _SURROGATE.search(source):
                json.dumps(value, ensure_ascii=False).encode()  # Raises unless every surrogate has its partner.
        except RecursionError:
            raise Damaged(line, TOO_DEEP) from None
        except UnicodeEncodeError:
            raise Damaged(line, "half of an escaped character (a lone surrogate); was an emoji cut?") from None
        self.skip(len(source))
        return line, value

    def _parse(self) -> tuple[Any, str]:
        """The next value and its source text. Read on for as long as an error may only be the end of the buffer."""
        while True:
            try:
                value, end = _DECODER.raw_decode(self._text, self._at)
                return value, self._text[self._at : end]
            except json.JSONDecodeError as error:
                problem = Damaged(self.line, f"not valid JSON: {self._explain(error)}")
                may_be_cut = error.msg.startswith("Unterminated") or error.pos >= len(self._text) - 16
                if may_be_cut and len(self._text) - self._at > MOST_CHARACTERS:
                    raise Damaged(self.line, TOO_LONG) from None
                if not (may_be_cut and self._read_more()):
                    raise problem from None
            except ValueError as error:  # A repeated key, or an integer with more digits than Python converts.
                raise Damaged(self.line, str(error).partition(";")[0]) from None

    def _explain(self, error: json.JSONDecodeError) -> str:
        if error.msg.startswith("Unterminated") or not self._text[error.pos :].strip():
            return "the file ends in the middle of this row"
        cause = error.msg.removesuffix(" at")
        if error.msg.startswith("Invalid control"):
            cause = "a line break, tab or other control character inside a string; is the row cut short?"
        if rest := self._text[error.pos : error.pos + 30].partition("\n")[0]:
            cause += f" at {excerpt(rest)}"
        if lines_below := self._text.count("\n", self._at, error.pos):
            cause += f" on line {self.line + lines_below}"
        return cause
