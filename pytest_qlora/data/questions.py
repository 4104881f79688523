"""Deciding whether two rows ask the same question. Leakage checks, splits and held-out rows all use this rule."""

import re
from array import array
from collections import defaultdict
from collections.abc import Hashable, Iterable, Iterator, Sequence
from itertools import accumulate, chain

import numpy as np
from numpy.typing import NDArray

from pytest_qlora.core.rows import Row, normalized

Run = tuple[int, ...]
"""The hashes of consecutive pieces of a text."""

_MARKERS = r"""[\n\t<>\[\]{}|#"=\uff1a]+|-+>|\u2192|(?<![^\s#>\]])(\w{1,20}):(?!\S)|:"""
_AT_MARKERS = re.compile(_MARKERS)
_AT_SENTENCES = re.compile(rf"{_MARKERS}|[.!?\u3002]+(?!\w)| - ")
_SHORTEST_QUESTION = 8
"""In bytes. A shorter question could occur in a text by chance, as an answer or a role's name."""


def chained(row: Row) -> list[int]:
    """Return one hash for each user turn, which covers that turn and all the user turns before it."""
    hashes = (hash(normalized(turn)) for turn in row.asked)
    return list(accumulate(hashes, lambda earlier, turn: hash((earlier, turn))))


class Asked:
    """An index of the questions that some rows ask. `row in asked` is true if one of them asks the row's question.

    Plain text has no turns, so any piece of it between line breaks, tags or labels such as "Q:" counts as a question.
    With `loosely`, the end of a sentence separates pieces too.
    """

    def __init__(self, rows: Iterable[Row] = (), *, loosely: bool = False) -> None:
        self._breaks = _AT_SENTENCES if loosely else _AT_MARKERS
        self._lines: dict[int, int] = {}
        self._openings: dict[int, dict[int, int]] = {}
        """The line of each conversation, by how many pieces its first question has, and then by their hash."""
        self._pieces, self._text_ends, self._text_lines = array("q"), array("q"), array("q")
        self._index: tuple[NDArray[np.int64], NDArray[np.intp]] | None = None
        self.add(rows)

    @property
    def has_texts(self) -> bool:
        return bool(self._text_lines)

    def add(self, rows: Iterable[Row]) -> None:
        for row in filter(lambda row: row.question.strip(), rows):
            for question in chained(row):
                self._lines.setdefault(question, row.line)
            run = self._hash_pieces(row.asked[0])
            if row.is_text:
                self._pieces.extend(run)
                self._text_ends.append(len(self._pieces))
                self._text_lines.append(row.line)
                self._index = None
            elif run and len(row.asked[0].encode()) >= _SHORTEST_QUESTION:
                self._openings.setdefault(len(run), {}).setdefault(hash(run), row.line)

    def __contains__(self, row: Row) -> bool:
        return next(self.lines_asking(row), None) is not None

    def lines_asking(self, row: Row) -> Iterator[int]:
        """Yield the line of the first row with the same question, then those of matches inside plain text.

        Either side may be the plain text: an indexed text can contain the row's question, or the other way round.
        """
        if not row.question.strip():
            return
        if (last := chained(row)[-1]) in self._lines:
            yield self._lines[last]
        if self.has_texts and len(row.question.encode()) >= _SHORTEST_QUESTION:
            paragraphs = [part for turn in row.asked for part in re.split(r"\n\s*\n", turn)]
            yield from self._texts_containing(paragraphs)
            if row.reference:  # Question and answer may be joined with nothing but a space.
                yield from self._texts_containing([*paragraphs[:-1], f"{paragraphs[-1]} {row.reference}"])
        if row.is_text and self._openings:
            run = self._hash_pieces(row.prompt)
            for size, lines in self._openings.items():
                windows = (hash(run[start : start + size]) for start in range(len(run) - size + 1))
                yield from (lines[window] for window in windows if window in lines)

    def _hash_pieces(self, text: str) -> Run:
        """Split a text at its breaks, and hash each normalized piece."""
        pieces = (normalized(piece) for piece in self._breaks.split(text) if piece)
        return tuple(hash(piece) for piece in pieces if piece)

    def _texts_containing(self, paragraphs: list[str]) -> Iterator[int]:
        """Yield the line of each plain text that contains all of these paragraphs, whole and in this order."""
        if not (runs := list(filter(None, map(self._hash_pieces, paragraphs)))):
            return
        if self._index is None:
            order = np.argsort(self._pieces, kind="stable")
            self._index = np.asarray(self._pieces)[order], order
        (ordered, order), wanted = self._index, np.array(list(chain(*runs)))
        starts, ends = ordered.searchsorted(wanted), ordered.searchsorted(wanted, "right")
        rarest = (ends - starts).argmin()
        for text in np.unique(np.searchsorted(self._text_ends, order[starts[rarest] : ends[rarest]], "right")).tolist():
            if _contains_in_order(
                tuple(self._pieces[self._text_ends[text - 1] if text else 0 : self._text_ends[text]]), runs
            ):
                yield self._text_lines[text]


def apart_from(rows: Iterable[Row], held_out: Sequence[Row]) -> list[Row]:
    """Return the rows that do not ask a held-out row's question at any of their turns."""
    asked, last = Asked(held_out), {question for row in held_out for question in chained(row)[-1:]}
    return [row for row in rows if row not in asked and last.isdisjoint(chained(row))]


def links_between(keys: Iterable[Hashable]) -> list[tuple[int, int]]:
    """Return pairs of indices that link all equal keys together. Empty keys are not linked."""
    firsts: dict[Hashable, int] = {}
    return [(at, first) for at, key in enumerate(keys) if key and (first := firsts.setdefault(key, at)) != at]


def clusters(size: int, links: Sequence[Sequence[int]]) -> list[list[int]]:
    """Group the indices below `size` into the connected components that the links form."""
    from scipy.sparse import coo_array
    from scipy.sparse.csgraph import connected_components

    ends = np.array(links, dtype=np.int64).reshape(-1, 2)
    graph = coo_array((np.ones(len(ends)), (ends[:, 0], ends[:, 1])), shape=(size, size))
    members = defaultdict(list)
    for index, cluster in enumerate(connected_components(graph, directed=False)[1].tolist()):
        members[cluster].append(index)
    return list(members.values())


def _contains_in_order(text: Run, runs: list[Run]) -> bool:
    """Whether the text contains every run, in this order."""
    done = 0
    for run in runs:
        start = next((at for at in range(done, len(text)) if text[at : at + len(run)] == run), None)
        if start is None:
            return False
        done = start + len(run)
    return True
