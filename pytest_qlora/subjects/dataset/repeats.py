"""Find rows that repeat or contradict each other, exactly or nearly, within one file and between files."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from pytest_qlora.core.rows import Row, normalized, spoken
from pytest_qlora.data.questions import Asked
from pytest_qlora.subjects.dataset.evidence import Overlap, Tally

SIMILAR = 0.8
"""Two texts are near duplicates if they have at least this share of their 5-byte substrings in common."""
_LABEL_CHARACTERS, _LABEL_WORDS = 60, 3

Signatures = NDArray[np.uint32]
Pairs = NDArray[np.int64]

_BINS, _BAND, _PIECE = 64, 4, 5
_EMPTY = np.uint32(2**32 - 1)
_MIX = np.uint64(0x9E3779B97F4A7C15)
_IGNORED = b" .,!?;:'\""
_BYTES_AT_ONCE = 2**21


class Repeats:
    """Finds duplicates and conflicting answers in one file. It keeps hashes and signatures, not the rows' text."""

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
            # System turns are left out, because a system prompt that every row shares would make all rows look alike.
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
            self._tally.add(kind, row.line, f"line {row.line} has the same prompt as line {line}")

    def finish(self) -> None:
        pairs = near_pairs(np.concatenate(self._signatures))
        for earlier, later in pairs[np.unique(pairs[:, 1], return_index=True)[1]].tolist():
            line = self._lines[later]
            self._tally.add("near_duplicate", line, f"line {line} is like line {self._lines[earlier]}")


class Questions:
    """An index of one file's questions, for finding rows of other files that ask the same or nearly the same."""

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
        """Return the exact matches and the near matches. Each maps an index in `rows` to a line of this file."""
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
        """Report which rows of the held-out file `name` have a question that is also in this file."""
        rows, tally = [row for row in held_out if row.question], Tally()
        for kind, verb, found in zip(("same", "near"), ("is", "is like"), self.matches(rows), strict=True):
            for index, line in found.items():
                tally.add(kind, rows[index].line, f"line {rows[index].line} {verb} line {line} of {self.name}")
        findings = tally.findings()
        same, near = findings.get("same"), findings.get("near")
        return Overlap(held_out=name, source=self.name, of_rows=len(rows), same=same, near=near)


def is_label(answer: str) -> bool:
    """Return whether an answer is short enough to be a class label.

    Different labels for one prompt are a contradiction. Longer answers may only be worded differently.
    """
    return len(answer) <= _LABEL_CHARACTERS and len(answer.split()) <= _LABEL_WORDS and answer[-1:] not in "!?"


def identity_of(row: Row) -> int:
    """Return a hash that is equal for exact duplicates."""
    return hash((str(row.tools), *((turn["role"], spoken(turn)) for turn in row.messages)))


def signatures(texts: Sequence[str]) -> Signatures:
    """Return the MinHash signature of each text, as one row of a table. The texts must be normalized already."""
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
        hashes = _mix_bits(hashes[within])
        slots = owner[:size][within] * _BINS + (hashes >> np.uint64(58)).astype(np.int32)
        np.minimum.at(table.reshape(-1), slots, (hashes >> np.uint64(26)).astype(np.uint32))
    return table


def near_pairs(table: Signatures, split: int | None = None) -> Pairs:
    """Return pairs (earlier, later) of indices of similar rows.

    Not every similar pair is returned, only enough to link each row to one that it resembles. With `split`, each pair
    has one row before that index and one row at or after it.
    """
    found = [np.empty((0, 2), np.int64)]
    for first in range(0, _BINS if len(table) else 0, _BAND):
        band = table[:, first : first + _BAND]
        keys = np.zeros(len(table), np.uint64)
        for column in band.T:
            keys = _mix_bits(keys + column)
        order = np.argsort(keys, kind="stable")
        order = order[(band != _EMPTY).any(axis=1)[order]]
        # Each row is compared with only one other row of its bucket, so that a large bucket is not quadratic.
        places = np.arange(len(order))
        before = places - 1 if split is None else np.maximum.accumulate(np.where(order < split, places, -1))
        wanted = (before >= 0) & (before != places) & (keys[order] == keys[order[before]])
        pairs = np.stack([order[before[wanted]], order[wanted]], axis=1)
        found += [part[_are_similar(table, part)] for part in np.array_split(pairs, len(pairs) // 2**14 + 1)]
    codes = np.unique(np.concatenate(found) @ np.array([len(table), 1]))
    return np.stack(np.divmod(codes, max(len(table), 1)), axis=1)


def _are_similar(table: Signatures, pairs: Pairs) -> NDArray[np.bool_]:
    first, second = table[pairs[:, 0]], table[pairs[:, 1]]
    used = (first != _EMPTY) | (second != _EMPTY)
    return np.asarray(((first == second) & used).sum(axis=1) >= SIMILAR * used.sum(axis=1))


def _mix_bits(values: NDArray[np.uint64]) -> NDArray[np.uint64]:
    values = values * _MIX
    return (values ^ (values >> np.uint64(32))) * _MIX
