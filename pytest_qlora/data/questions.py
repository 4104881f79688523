"""The one rule for "the same question", for leakage, splits and held-out rows."""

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
_SHORTEST = 8
"""Bytes. A shorter question may stand in a text by chance, as an answer or a role's name."""


def chained(row: Row) -> list[int]:
    """A hash for each user turn, of all that has been asked by then."""
    hashes = (hash(normalized(turn)) for turn in row.asked)
    return list(accumulate(hashes, lambda earlier, turn: hash((earlier, turn))))


class Asked:
    """What some rows ask, kept as hashes. A row is among them if one of them asks what it asks last.

    Plain text has no turns, so it asks whatever stands in it between line breaks, tags or labels such as "Q:".
    With `loosely`, the end of a sentence counts as such a break too.
    """

    def __init__(self, rows: Iterable[Row] = (), *, loosely: bool = False) -> None:
        self._breaks = _AT_SENTENCES if loosely else _AT_MARKERS
        self._lines: dict[int, int] = {}
        self._openings: dict[int, dict[int, int]] = {}
        """The lines of conversations, by the number and the hash of the pieces of their first question."""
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
            run = self._run(row.asked[0])
            if row.is_text:
                self._pieces.extend(run)
                self._text_ends.append(len(self._pieces))
                self._text_lines.append(row.line)
                self._index = None
            elif run and len(row.asked[0].encode()) >= _SHORTEST:
                self._openings.setdefault(len(run), {}).setdefault(hash(run), row.line)

    def __contains__(self, row: Row) -> bool:
        return next(self.lines_asking(row), None) is not None

    def lines_asking(self, row: Row) -> Iterator[int]:
        """The line of the first row that asks the same, then those where one of the two stands within the other."""
        if not row.question.strip():
            return
        if (last := chained(row)[-1]) in self._lines:
            yield self._lines[last]
        if self.has_texts and len(row.question.encode()) >= _SHORTEST:
            paragraphs = [part for turn in row.asked for part in re.split(r"\n\s*\n", turn)]
            yield from self._texts_holding(paragraphs)
            if row.reference:  # Question and answer may be joined with nothing but a space.
                yield from self._texts_holding([*paragraphs[:-1], f"{paragraphs[-1]} {row.reference}"])
        if row.is_text and self._openings:
            run = self._run(row.prompt)
            for size, lines in self._openings.items():
                windows = (hash(run[start : start + size]) for start in range(len(run) - size + 1))
                yield from (lines[window] for window in windows if window in lines)

    def _run(self, text: str) -> Run:
        pieces = (normalized(piece) for piece in self._breaks.split(text) if piece)
        return tuple(hash(piece) for piece in pieces if piece)

    def _texts_holding(self, paragraphs: list[str]) -> Iterator[int]:
        """The lines of the texts that hold each paragraph whole, in this order."""
        if not (runs := list(filter(None, map(self._run, paragraphs)))):
            return
        if self._index is None:
            order = np.argsort(self._pieces, kind="stable")
            self._index = np.asarray(self._pieces)[order], order
        (ordered, order), wanted = self._index, np.array(list(chain(*runs)))
        starts, ends = ordered.searchsorted(wanted), ordered.searchsorted(wanted, "right")
        rarest = (ends - starts).argmin()
        for text in np.unique(np.searchsorted(self._text_ends, order[starts[rarest] : ends[rarest]], "right")).tolist():
            if _holds(tuple(self._pieces[self._text_ends[text - 1] if text else 0 : self._text_ends[text]]), runs):
                yield self._text_lines[text]


def _holds(text: Run, runs: list[Run]) -> bool:
    done = 0
    for run in runs:
        start = next((at for at in range(done, len(text)) if text[at : at + len(run)] == run), None)
        if start is None:
            return False
        done = start + len(run)
    return True


def apart_from(rows: Iterable[Row], held_out: Sequence[Row]) -> list[Row]:
    """The rows that ask, at no turn, what a held-out row asks."""
    asked, last = Asked(held_out), {question for row in held_out for question in chained(row)[-1:]}
    return [row for row in rows if row not in asked and last.isdisjoint(chained(row))]


def links_between(keys: Iterable[Hashable]) -> list[tuple[int, int]]:
    """Pairs of indices that join all equal keys, apart from empty ones."""
    firsts: dict[Hashable, int] = {}
    return [(at, first) for at, key in enumerate(keys) if key and (first := firsts.setdefault(key, at)) != at]


def clusters(size: int, links: Sequence[Sequence[int]]) -> list[list[int]]:
    """The indices below `size`, in the groups that chains of links make."""
    from scipy.sparse import coo_array
    from scipy.sparse.csgraph import connected_components

    ends = np.array(links, dtype=np.int64).reshape(-1, 2)
    graph = coo_array((np.ones(len(ends)), (ends[:, 0], ends[:, 1])), shape=(size, size))
    members = defaultdict(list)
    for index, cluster in enumerate(connected_components(graph, directed=False)[1].tolist()):
        members[cluster].append(index)
    return list(members.values())
