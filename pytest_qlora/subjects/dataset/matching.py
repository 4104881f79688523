"""Match the sequences that a collator produced to the rows that it was given, and check their labels.

A trainer may shuffle, truncate, pack or drop rows without recording which is which, so rows are recognised by their
tokens. Each token is stored as one character, which lets `str` methods do the searching.
"""

import os
from bisect import bisect_left
from collections import defaultdict
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass
from typing import Any

from pytest_qlora.data.encoding import IGNORED
from pytest_qlora.subjects.dataset.evidence import ShownRow, Tally
from pytest_qlora.subjects.dataset.tokens import answer_end, quoted, show_row, stop_position

_SAMPLES = 2


def as_characters(ids: Iterable[int]) -> str:
    return "".join(map(chr, ids))


@dataclass(slots=True)
class ExpectedRow:
    """One row as the model should receive it, and how much of it the model has received so far."""

    line: int
    tokens: str
    answers: list[tuple[int, int]]
    whole: bool
    """True if the prompt is meant to be supervised too."""
    seen: bool = False
    reached: int = 0
    """The number of its tokens that the model was given."""


class RowMatcher:
    """Call `match` on each sequence of an epoch, then `finish`. Findings are added to the tally."""

    def __init__(
        self,
        rows: list[ExpectedRow],
        tokenizer: Any,
        stops: Collection[int],
        max_length: int,
        splits: bool,
        tally: Tally,
    ) -> None:
        self.rows, self.tokenizer, self.stops, self.max_length, self.tally = rows, tokenizer, stops, max_length, tally
        self.splits = splits
        self._rows_by_tokens: dict[str, list[ExpectedRow]] = defaultdict(list)
        for row in reversed(rows):
            self._rows_by_tokens[row.tokens].append(row)
        self._sorted = sorted(self._rows_by_tokens)
        # Packing may split a long row at multiples of max_length, and truncation may keep its end.
        self._pieces: dict[str, list[tuple[ExpectedRow, int]]] = defaultdict(list)
        for row in (row for row in rows if len(row.tokens) > max_length):
            offsets = range(max_length, len(row.tokens), max_length) if splits else [len(row.tokens) - max_length]
            for offset in offsets:
                self._pieces[row.tokens[offset : offset + max_length]].append((row, offset))
        self._fillers = as_characters(token for token in [tokenizer.pad_token_id, *stops] if token is not None)
        self._bos = None if tokenizer.bos_token_id is None else chr(tokenizer.bos_token_id)
        self._noted: set[tuple[str, int]] = set()
        self._unmatched: list[ShownRow] = []
        self._faulty: list[ShownRow] = []
        self._first: list[ShownRow] = []
        self.joined = False
        """True if some sequence contained several rows with no marker between them."""

    @property
    def samples(self) -> list[ShownRow]:
        return (self._faulty or self._first)[:_SAMPLES]

    def match(self, ids: Sequence[int], labels: Sequence[int]) -> list[int]:
        """Check the labels of one sequence, and return the index at which each row in it starts."""
        text, at, starts, findings = as_characters(ids), 0, [], len(self._noted)
        row: ExpectedRow | None = None
        while at < len(text):
            if not text[at:].strip(self._fillers):
                # One extra supervised end token does no harm, but several mean that the padding is trained on.
                if row and sum(label != IGNORED for label in labels[at:]) > 1:
                    self._note("padding_supervised", row)
                break
            doubled = self._bos is not None and text.startswith(self._bos * 2, at)
            found = self._find(text[at:]) or (self._find(text[at + 1 :]) if doubled else None)
            if found is None:
                self._unmatched.append(self._sample(0, ids, labels) if not self._unmatched else self._unmatched[0])
                break
            row, offset, size = found
            starts.append(at)
            if doubled and not text.startswith(row.tokens[offset : offset + size], at):
                self._note("double_bos", row)
                at += 1
            altered = offset + size < len(row.tokens) and at + size < len(text)
            self._check_labels(row, offset, ids[at : at + size], labels[at : at + size], altered)
            at += size
            if altered:
                break
        kept = self._faulty if len(self._noted) > findings else self._first
        if starts and row and len(kept) < _SAMPLES:
            kept.append(self._sample(row.line, ids[starts[-1] :], labels[starts[-1] :]))
        self.joined |= len(starts) > 1
        return starts

    def finish(self) -> None:
        """Record the sequences that matched no row, and the rows that never arrived or arrived truncated."""
        # Rows that were concatenated and then cut into blocks cannot all be recognised. The concatenation is the defect
        # to report, so unmatched rows are ignored in that case.
        unmatched = [] if self.joined else self._unmatched
        for sample in unmatched:
            self.tally.add(
                "other_text", None, f"the first is {quoted(''.join(text for text, _ in sample.pieces), 100)}"
            )
        self._faulty += unmatched[:1]
        for row in self.rows if not self.joined else ():
            ids = [*map(ord, row.tokens)] if row.reached < len(row.tokens) else []
            if not row.seen and not unmatched:
                fits = any(start < self.max_length for start, _ in row.answers)
                self._note("removed" if fits else "dropped", row)
            elif row.seen and ids and row.answers and row.reached < answer_end(ids, row.answers[-1], self.stops):
                # If the row ended before max_length, the stop token was removed by something other than truncation.
                lost_its_stop = row.reached < self.max_length and row.reached == stop_position(
                    ids, row.answers[-1], self.stops
                )
                self._note("stop_masked" if lost_its_stop else "truncated", row)

    def _find(self, text: str) -> tuple[ExpectedRow, int, int] | None:
        """Return the row that `text` starts with, the offset into that row, and the number of tokens that match."""
        if text in self._rows_by_tokens:
            return self._take(text), 0, len(text)
        if pieces := self._pieces.get(text):
            return *pieces.pop(), len(text)
        place = bisect_left(self._sorted, text)
        neighbours = self._sorted[max(0, place - 1) : place + 1]
        size, tokens = max((len(os.path.commonprefix([text, tokens])), tokens) for tokens in neighbours)  # noqa: RUF071
        if size == len(text):  # Rows that are identical up to the truncation are neighbours in sorted order.
            for other in (self._sorted[index] for index in range(place, len(self._sorted))):
                if not other.startswith(text) or not self._rows_by_tokens[other][-1].seen:
                    tokens = other if other.startswith(text) else tokens
                    break
        answers = self._rows_by_tokens[tokens][-1].answers
        if size in (len(text), len(tokens)) or (answers and size >= max(answers[0][0], 2)):
            return self._take(tokens), 0, size
        return None

    def _take(self, tokens: str) -> ExpectedRow:
        """Return the next row with these tokens. The last of several identical rows can be returned repeatedly."""
        identical = self._rows_by_tokens[tokens]
        return identical.pop() if len(identical) > 1 else identical[0]

    def _check_labels(
        self, row: ExpectedRow, offset: int, ids: Sequence[int], labels: Sequence[int], altered: bool
    ) -> None:
        """Check the labels of a matched row. `altered` means that the sequence departs from the row before its end."""
        end = offset + len(ids)
        row.seen, row.reached = True, len(row.tokens) if altered else row.reached + len(ids)
        if offset and not self.splits:
            self._note("truncated", row)
        supervised = {offset + at for at, label in enumerate(labels) if label != IGNORED and at}
        allowed = {at for start, stop in row.answers for at in range(start, stop)}
        if any(label not in (IGNORED, token) for token, label in zip(ids, labels, strict=True)):
            self._note("labels_shifted", row)
        elif not supervised and not altered and any(offset < at < end for at in allowed):
            self._note("all_masked", row)
        else:
            if not row.whole and (extra := supervised - allowed):
                text = self.tokenizer.decode([ids[at - offset] for at in sorted(extra)[:60]])
                self._note("prompt_supervised", row, f"line {row.line} is trained on {quoted(text)}")
            tokens = [*map(ord, row.tokens)]
            for span in row.answers:
                wanted = range(
                    max(span[0], offset + 1), min(answer_end(tokens, span, self.stops), len(tokens) if altered else end)
                )
                missing = set(wanted) - supervised
                if (stop := stop_position(tokens, span, self.stops)) in missing:
                    self._note("stop_masked", row)
                if missing - {stop}:
                    self._note("answer_masked", row)

    def _note(self, kind: str, row: ExpectedRow, note: str = "") -> None:
        """Record a finding, at most once for each kind and row."""
        if (kind, id(row)) not in self._noted:
            self._noted.add((kind, id(row)))
            self.tally.add(kind, row.line, note)

    def _sample(self, line: int, ids: Sequence[int], labels: Sequence[int]) -> ShownRow:
        return show_row(line, ids, labels, self.tokenizer)
