"""Rows that repeat or contradict each other, within one file and between files."""

from collections.abc import Sequence

import numpy as np

from pytest_qlora.core.evidence.data import Overlap, Tally
from pytest_qlora.core.rows import Row, normalized, spoken
from pytest_qlora.data.similarity import Signatures, near_pairs, signatures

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
    """What one file's rows ask."""

    def __init__(self, name: str) -> None:
        self.name = name
        self.lines: list[int] = []
        self._asked: dict[int, int] = {}
        self._last: list[int] = []
        self._signatures: list[Signatures] = [signatures([])]

    def add(self, rows: Sequence[Row]) -> None:
        last = []
        for row in rows:
            if (questions := row.questions()) and questions[-1]:
                for question in questions:
                    self._asked.setdefault(hash(question), row.line)
                self.lines.append(row.line)
                last.append(questions[-1])
        self._last += map(hash, last)
        self._signatures.append(signatures(last))

    def alike(self, rows: Sequence[Row]) -> set[int]:
        """The indices of the rows that ask any of these questions, or nearly."""
        asked, split = [row.questions() or [""] for row in rows], len(self.lines)
        table = np.concatenate([*self._signatures, signatures([questions[-1] for questions in asked])])
        same = {index for index, questions in enumerate(asked) if any(hash(q) in self._asked for q in questions)}
        return same | {later - split for later in near_pairs(table, split)[:, 1].tolist()}

    def leaked_into(self, held_out: "Questions") -> Overlap:
        tally = Tally()
        for line, question in zip(held_out.lines, held_out._last, strict=True):
            if question in self._asked:
                tally.add("same", line, f"line {line} is line {self._asked[question]} of {self.name}")
        split = len(self.lines)
        pairs = near_pairs(np.concatenate([*self._signatures, *held_out._signatures]), split)
        for source, other in pairs[np.unique(pairs[:, 1], return_index=True)[1]].tolist():
            if held_out._last[other - split] not in self._asked:
                line = held_out.lines[other - split]
                tally.add("near", line, f"line {line} is like line {self.lines[source]} of {self.name}")
        found = tally.findings()
        return Overlap(
            held_out=held_out.name,
            source=self.name,
            of_rows=len(held_out.lines),
            same=found.get("same"),
            near=found.get("near"),
        )
