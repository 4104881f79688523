"""Rows that repeat or contradict each other, exactly or nearly, within one file and between files."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from pytest_qlora.core.rows import Row, normalized, spoken
from pytest_qlora.data.questions import Asked
from pytest_qlora.subjects.dataset.evidence import Overlap, Tally

SIMILAR = 0.8
"""The share of their pieces that near duplicates have in common."""

Signatures = NDArray[np.uint32]
Pairs = NDArray[np.int64]

_BINS, _BAND, _PIECE = 64, 4, 5
_EMPTY = np.uint32(2**32 - 1)
_MIX = np.uint64(0x9E3779B97F4A7C15)
_IGNORED = b" .,!?;:'\""
_BYTES_AT_ONCE = 2**21


def signatures(texts: Sequence[str]) -> Signatures:
    """One row for each text, which has been normalized already."""
    table = np.full((len(texts), _BINS), _EMPTY)
    encoded = [text.encode().translate(None, _IGNORED).ljust(_PIECE) for text in texts]
    lengths = np.fromiter(map(len, encoded), np.int64, len(encoded))
    ends, joined = lengths.cumsum(), np.frombuffer(b"".join(encoded), np.uint8)
    owners = np.repeat(np.arange(len(texts), dtype=np.int32), lengths)
    for start in range(0, int(ends[-1]) - _PIECE + 1 if len(ends) else 0, _BYTES_AT_ONCE):
        data, owner = (array[start : start + _BYTES_AT_ONCE + _PIECE - 1] for array in (joined, owners))
        size = len(data) - _PIECE + 1
        hashes = np.zeros(size, np.uint64)
        for offset in range(_PIECE):
            hashes <<= np.uint64(8)
            hashes |= data[offset : offset + size]
        within = owner[:size] == owner[_PIECE - 1 :]
        hashes = _mixed(hashes[within])
        slots = owner[:size][within] * _BINS + (hashes >> np.uint64(58)).astype(np.int32)
        np.minimum.at(table.reshape(-1), slots, (hashes >> np.uint64(26)).astype(np.uint32))
    return table


def _mixed(values: NDArray[np.uint64]) -> NDArray[np.uint64]:
    values = values * _MIX
    return (values ^ (values >> np.uint64(32))) * _MIX


def near_pairs(table: Signatures, split: int | None = None) -> Pairs:
    """Pairs (earlier, later) of similar rows: enough to link each row to one that it is near, not every pair.

    With `split`, only pairs of a row before that index and a row from it on.
    """
    found = [np.empty((0, 2), np.int64)]
    for first in range(0, _BINS if len(table) else 0, _BAND):
        band = table[:, first : first + _BAND]
        keys = np.zeros(len(table), np.uint64)
        for column in band.T:
            keys = _mixed(keys + column)
        order = np.argsort(keys, kind="stable")
        order = order[(band != _EMPTY).any(axis=1)[order]]
        # Each row is compared with one other of its bucket, so a large bucket costs no more than many small ones.
        places = np.arange(len(order))
        before = places - 1 if split is None else np.maximum.accumulate(np.where(order < split, places, -1))
        wanted = (before >= 0) & (before != places) & (keys[order] == keys[order[before]])
        pairs = np.stack([order[before[wanted]], order[wanted]], axis=1)
        found += [part[_similar(table, part)] for part in np.array_split(pairs, len(pairs) // 2**14 + 1)]
    codes = np.unique(np.concatenate(found) @ np.array([len(table), 1]))
    return np.stack(np.divmod(codes, max(len(table), 1)), axis=1)


def _similar(table: Signatures, pairs: Pairs) -> NDArray[np.bool_]:
    first, second = table[pairs[:, 0]], table[pairs[:, 1]]
    used = (first != _EMPTY) | (second != _EMPTY)
    return np.asarray(((first == second) & used).sum(axis=1) >= SIMILAR * used.sum(axis=1))


_LABEL_CHARACTERS, _LABEL_WORDS = 60, 3


def is_label(answer: str) -> bool:
    """Short enough to be a class. Two ways to word a longer answer do not contradict each other."""
    return len(answer) <= _LABEL_CHARACTERS and len(answer.split()) <= _LABEL_WORDS and answer[-1:] not in "!?"


def identity_of(row: Row) -> int:
    return hash((str(row.tools), *((turn["role"], spoken(turn)) for turn in row.messages)))


class Repeats:
    """Keeps 64-bit hashes and signatures of the rows, not their text."""

    def __init__(self, tally: Tally) -> None:
        self._tally = tally
        self._first: dict[int, int] = {}
        self._answers: dict[int, tuple[int, int, bool]] = {}
        self._lines: list[int] = []
        self._signatures: list[Signatures] = []

    def add(self, rows: Sequence[Row]) -> None:
        distinct = []
        for row in rows:
            if (identity := identity_of(row)) in self._first:
                self._tally.add("duplicate", row.line, f"line {row.line} repeats line {self._first[identity]}")
                continue
            self._first[identity] = row.line
            turns = [normalized(spoken(turn)) for turn in row.messages]
            # A system prompt that every row shares would make all rows alike.
            distinct.append(
                " ".join(t for t, turn in zip(turns, row.messages, strict=True) if turn["role"] != "system")
            )
            self._lines.append(row.line)
            if row.answered and turns[-1]:
                self._compare_answers(row, hash((str(row.tools), *turns[:-1])), turns[-1].rstrip("."))
        self._signatures.append(signatures(distinct))

    def _compare_answers(self, row: Row, asked: int, answer: str) -> None:
        line, first, label = self._answers.setdefault(asked, (row.line, hash(answer), is_label(answer)))
        if first != hash(answer):
            kind = "conflicting_labels" if label and is_label(answer) else "conflicting_answers"
            self._tally.add(kind, row.line, f"line {row.line} asks what line {line} asks")

    def finish(self) -> None:
        pairs = near_pairs(np.concatenate(self._signatures))
        for earlier, later in pairs[np.unique(pairs[:, 1], return_index=True)[1]].tolist():
            line = self._lines[later]
            self._tally.add("near_duplicate", line, f"line {line} is like line {self._lines[earlier]}")


class Questions:
    """What one file's rows ask, exactly or nearly."""

    def __init__(self, name: str) -> None:
        self.name = name
        self._asked, self._in_sentences = Asked(), Asked(loosely=True)
        self._lines: list[int] = []
        self._signatures: list[Signatures] = [signatures([])]

    def add(self, rows: Sequence[Row]) -> None:
        asking = [row for row in rows if row.question]
        self._asked.add(asking)
        self._in_sentences.add(row for row in asking if row.is_text)
        self._lines += [row.line for row in asking]
        self._signatures.append(signatures([row.question for row in asking]))

    def matches(self, rows: Sequence[Row]) -> tuple[dict[int, int], dict[int, int]]:
        """By a row's index, the line here that asks the same, and else one that nearly does."""
        split = len(self._lines)
        pairs = near_pairs(np.concatenate([*self._signatures, signatures([row.question for row in rows])]), split)
        near = {later - split: self._lines[earlier] for earlier, later in pairs[::-1].tolist()}
        same: dict[int, int] = {}
        for index, row in enumerate(rows):
            for found, asked in ((near, self._in_sentences), (same, self._asked)):
                if (line := next(asked.lines_asking(row), None)) is not None:
                    found.setdefault(index, line)
        return same, {index: line for index, line in sorted(near.items()) if index not in same}

    def leaked_into(self, name: str, held_out: Sequence[Row]) -> Overlap:
        rows, tally = [row for row in held_out if row.question], Tally()
        for kind, verb, found in zip(("same", "near"), ("is", "is like"), self.matches(rows), strict=True):
            for index, line in found.items():
                tally.add(kind, rows[index].line, f"line {rows[index].line} {verb} line {line} of {self.name}")
        findings = tally.findings()
        same, near = findings.get("same"), findings.get("near")
        return Overlap(held_out=name, source=self.name, of_rows=len(rows), same=same, near=near)
