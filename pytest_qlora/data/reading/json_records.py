"""Records from JSON Lines, a JSON array, or objects one after another. None of them is held in memory whole."""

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
_TURNS = re.compile(r'\[\s*\{\s*"(?:role|from)"\s*:')
_PAIRS = re.compile(r'\[\s*"(?:[^"\\]|\\.)*+"\s*,\s*(?:"(?:[^"\\]|\\.)*+"|[\w.-]+)\s*\]\s*\[')
"""One [question, answer] after another, which would otherwise be taken for lists of two texts."""


def _once_each(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    record = dict(pairs)
    if len(record) < len(pairs):
        twice = Counter(key for key, _ in pairs).most_common(1)[0][0]
        raise ValueError(f"the key {excerpt(twice, 40)} appears twice in one object")
    return record


_DECODER = json.JSONDecoder(object_pairs_hook=_once_each)


class _Cursor:
    """A window on the text that always knows its line."""

    def __init__(self, stream: TextIO) -> None:
        self.stream, self.text, self.at, self.line = stream, "", 0, 1

    def more(self) -> bool:
        block = self.stream.read(max(_BLOCK, len(self.text) - self.at))
        self.text, self.at = self.text[self.at :] + block, 0
        return bool(block)

    def move(self, to: int) -> None:
        self.line += self.text.count("\n", self.at, to)
        self.at = to

    def peek(self) -> str:
        """The next character that is not a space; nothing at the end."""
        line = self.line
        for _ in range(MOST_CHARACTERS // _BLOCK):
            self.move(_SPACE.match(self.text, self.at).end())  # type: ignore[union-attr]
            if self.at < len(self.text) or not self.more():
                return self.text[self.at : self.at + 1]
        raise Damaged(line, TOO_BLANK)

    def take(self, character: str) -> bool:
        if found := self.peek() == character:
            self.at += 1
        return found

    def record(self) -> tuple[int, Any]:
        value, end = self._decode()
        source, line = self.text[self.at : end], self.line
        if len(source) > MOST_CHARACTERS:
            raise Damaged(line, TOO_LONG)
        if source.count("[") + source.count("{") > MOST_DEPTH and is_too_deep(value, MOST_DEPTH):
            raise Damaged(line, TOO_DEEP)
        if _SURROGATE.search(source):
            try:
                json.dumps(value, ensure_ascii=False).encode()
            except UnicodeEncodeError:
                raise Damaged(line, "half of an escaped character (a lone surrogate); was an emoji cut?") from None
        self.move(end)
        return line, value

    def _decode(self) -> tuple[Any, int]:
        while True:
            try:
                return _DECODER.raw_decode(self.text, self.at)
            except RecursionError:
                raise Damaged(self.line, TOO_DEEP) from None
            except json.JSONDecodeError as error:
                problem = self._invalid(error)
                # The error may be no more than the end of the window.
                if not error.msg.startswith("Unterminated") and error.pos < len(self.text) - 16:
                    raise problem from None
                if len(self.text) - self.at > MOST_CHARACTERS:
                    raise Damaged(self.line, TOO_LONG) from None
                if not self.more():
                    raise problem from None
            except ValueError as error:
                raise Damaged(self.line, str(error).partition(";")[0]) from None

    def _invalid(self, error: json.JSONDecodeError) -> Damaged:
        line = self.line + self.text.count("\n", self.at, error.pos)
        rest = self.text[error.pos : error.pos + 30].partition("\n")[0]
        cause = error.msg.removesuffix(" at").removesuffix(" starting")
        if error.msg.startswith("Unterminated") or not self.text[error.pos :].strip():
            return Damaged(self.line, "not valid JSON: the file ends in the middle of this row")
        if error.msg.startswith("Invalid control"):
            cause = "a line break, tab or other control character inside a string; is the row cut short?"
        where = f" at {excerpt(rest)}" * bool(rest) + f" on line {line}" * (line != self.line)
        return Damaged(self.line, f"not valid JSON: {cause}{where}")


def json_records(stream: TextIO) -> Records:
    cursor = _Cursor(stream)
    pairs = cursor.peek() and _PAIRS.match(cursor.text, cursor.at)
    while first := cursor.peek():
        if len(cursor.text) - cursor.at < 256:
            cursor.more()
        if (wrapper := _WRAPPER.match(cursor.text, cursor.at)) and not _has_other_keys(cursor):
            cursor.move(wrapper.end())
            yield from _array(cursor)
            if not cursor.take("}"):
                raise Damaged(cursor.line, "more follows the list of rows; keep one list in each file")
        elif first == "[" and not (pairs or _TURNS.match(cursor.text, cursor.at)):
            yield from _array(cursor)
        else:
            line, record = cursor.record()
            if not isinstance(record, dict | list):
                raise Damaged(line, f"a row is a JSON object, not {record!r:.40}")
            yield line, record
            cursor.take(",")


def split_records(stream: TextIO, name: str) -> Records:
    """The rows under one key of an object of splits."""
    names = []
    for key, rows in _splits(stream):
        if key == name:
            yield from rows
        names.append(key)
    if names.count(name) != 1:
        found = "has it twice" if name in names else f"has {some_of(map(excerpt, names), 8) or 'none'}"
        raise Damaged(None, f"the split {excerpt(name)} is asked for, and the file {found}")


def split_names(stream: TextIO) -> list[str]:
    """Empty unless the file is one object that holds lists."""
    try:
        return [key for key, _ in _splits(stream)]
    except Damaged:
        return []


def _splits(stream: TextIO) -> Iterator[tuple[str, Records]]:
    stream.seek(0)
    cursor = _Cursor(stream)
    if not cursor.take("{"):
        raise Damaged(None, "it is not one JSON object of splits")
    while not cursor.take("}"):
        key = cursor.record()[1] if cursor.peek() == '"' else None
        if key is None or not cursor.take(":"):
            raise Damaged(cursor.line, "not valid JSON: a split's name is missing, or the file is cut short")
        if cursor.peek() == "[":
            yield key, (rows := _array(cursor))
            for _ in rows:
                pass
        else:
            cursor.record()
        cursor.take(",")
    if cursor.peek():
        raise Damaged(cursor.line, "more follows the object of splits")


def _has_other_keys(cursor: _Cursor) -> bool:
    """A row may happen to start with a list called "items". What is too long for the window is no such row."""
    if len(cursor.text) - cursor.at < _BLOCK:
        cursor.more()
    try:
        return len(json.JSONDecoder().raw_decode(cursor.text, cursor.at)[0]) > 1
    except (ValueError, RecursionError):
        return False


def _array(cursor: _Cursor) -> Records:
    cursor.take("[")
    while not cursor.take("]"):
        if not cursor.peek():
            raise Damaged(cursor.line, "not valid JSON: the file ends before its list of rows does")
        yield cursor.record()
        if not cursor.take(",") and cursor.peek() not in ("]", ""):
            raise Damaged(cursor.line, "not valid JSON: a comma is missing between two rows")
