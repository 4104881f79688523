"""Make seeded, stratified splits in which no question appears in two splits."""

import json
import random
import tempfile
from array import array
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Self

import numpy as np

from pytest_qlora.core.errors import BadInput
from pytest_qlora.core.limits import parse_json
from pytest_qlora.core.recipe.sources import RowSource
from pytest_qlora.core.rows import Row, cell_key, key_of, normalized
from pytest_qlora.core.text import count, excerpt, nearest
from pytest_qlora.data.questions import Asked, chained, clusters, links_between
from pytest_qlora.data.reading.formats import to_row
from pytest_qlora.data.writing import line_of, with_its_columns
from pytest_qlora.subjects.dataset.personal import mask_record
from pytest_qlora.subjects.dataset.repeats import identity_of, near_pairs, signatures

_FEWEST_IN_A_CLASS = 3


class Spool:
    """Keeps the masked and deduplicated rows in a temporary file, so that they need not fit in memory."""

    def __init__(self, out: Path, source: RowSource, *, mask: bool, drop_duplicates: bool) -> None:
        self._out, self._source, self._mask, self._drop_duplicates = out, source, mask, drop_duplicates
        self._starts = array("q")
        self.masked = self.dropped = 0

    def __enter__(self) -> Self:
        # The file has no name, so it disappears even if this process is killed. It is on the output's disk, because
        # /tmp may be in memory.
        near = next(folder for folder in (self._out, *self._out.absolute().parents) if folder.exists())
        self._file = tempfile.TemporaryFile(dir=near)
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        with suppress(OSError):  # On a full disk, closing fails when it flushes the buffer.
            self._file.close()
        if isinstance(error, OSError) and error.filename is None:
            error.filename = str(self._out)

    def keep(self, rows: Iterable[Row]) -> Iterator[Row]:
        """Store and yield the rows to keep. Masking comes first, because it can turn two rows into duplicates."""
        seen: set[int] = set()
        for row in rows:
            line = line_of(record := with_its_columns(row, self._source))
            if self._mask and (masked := line_of(mask_record(record))) != line:
                self.masked, line = self.masked + 1, masked
                row = row.model_copy(update={key: mask_record(getattr(row, key)) for key in ("messages", "tools")})
            if self._drop_duplicates:
                if (identity := identity_of(row)) in seen:
                    self.dropped += 1
                    continue
                seen.add(identity)
            self._starts.append(self._file.tell())
            self._file.write(line)
            yield row

    def lines(self, indices: Iterable[int]) -> Iterator[bytes]:
        for index in indices:
            self._file.seek(self._starts[index])
            yield self._file.readline()

    def rows(self) -> Iterator[Row]:
        for line in self.lines(range(len(self._starts))):
            yield to_row(json.loads(line), 0, RowSource())[0]


@dataclass(frozen=True)
class Split:
    parts: dict[str, list[int]]
    """The indices of the rows in each split."""
    strata: int
    near_duplicates_together: bool
    """False if so many rows are alike that keeping them together would leave nothing to split."""


class Splitter:
    """Call `add` on each batch of rows, then `deal`. Only hashes of the rows are kept."""

    def __init__(self, stratify: str | None, group: str | None) -> None:
        self._stratify, self._group = stratify, group
        self._strata: list[int] = []
        self._groups: list[int] = []
        self._questions: list[tuple[int, ...]] = []
        self._signatures = [signatures([])]
        self._texts, self._kinds = Asked(), set[bool]()

    def add(self, rows: Sequence[Row]) -> None:
        for row in rows:
            if row.is_text:
                self._texts.add([row.model_copy(update={"line": len(self._strata)})])
            self._kinds.add(row.is_text)
            self._strata.append(hash(_value_of(row, self._stratify) if self._stratify else _class_of(row)))
            self._groups += [hash(_value_of(row, self._group))] if self._group else []
            self._questions.append(tuple(chained(row)) if row.question else ())
        self._signatures.append(signatures([row.question for row in rows]))

    def deal(self, shares: Mapping[str, float], seed: int, rows: Iterable[Row]) -> Split:
        """Assign each row to a split. The `shares` add up to 1.

        `rows` are the same rows again. They are read only if the file mixes conversations with plain text, which may
        contain those conversations.
        """
        size, last = len(self._strata), {asked[-1]: index for index, asked in enumerate(self._questions) if asked}
        links = [(at, last[q]) for at, asked in enumerate(self._questions) for q in asked if last.get(q, at) != at]
        links += links_between(self._groups)
        for at, row in enumerate(rows) if len(self._kinds) > 1 else ():
            links += [] if row.is_text else [(at, text) for text in self._texts.lines_asking(row)]
        near = near_pairs(np.concatenate(self._signatures)).tolist()
        strict, loose = clusters(size, links + near), clusters(size, links)
        # Rows written from one template are all near duplicates, which can make a cluster too large to keep whole.
        largest = max(max(map(len, loose)), 2, size * min(shares.values()) / 2)
        together = max(map(len, strict)) <= largest and len(strict) >= len(shares)
        if len(dealt := strict if together else loose) < len(shares):
            raise BadInput(f"{count(len(dealt), 'independent row')} cannot fill {len(shares)} splits")
        times = Counter(self._strata)
        strata = [each if self._stratify or times[each] >= _FEWEST_IN_A_CLASS else hash("") for each in self._strata]
        sides = _assign_clusters(dealt, shares, strata, random.Random(seed))
        return Split({name: sorted(side) for name, side in sides.items()}, len(set(strata)), together)


def _value_of(row: Row, column: str) -> str:
    if key_of(column) not in map(key_of, row.columns):
        raise BadInput(f"line {row.line} has no column {excerpt(column)}{nearest(column, row.columns)}")
    return cell_key(row.column(column))


def _class_of(row: Row) -> str:
    """Return the row's normalized answer, which is its stratum when no column is named."""
    answer = row.reference or ""
    with suppress(ValueError):
        answer = json.dumps(parse_json(answer), sort_keys=True) if answer.lstrip().startswith("{") else answer
    return normalized(answer)


def _assign_clusters(
    clusters: list[list[int]], shares: Mapping[str, float], strata: Sequence[int], generator: random.Random
) -> dict[str, list[int]]:
    """Give each cluster to the split that is furthest below its share.

    Shortfalls carry over from one stratum to the next, so that the totals match the shares too.
    """
    generator.shuffle(clusters)
    by_stratum = defaultdict(list)
    for cluster in clusters:
        by_stratum[Counter(strata[index] for index in cluster).most_common(1)[0][0]].append(cluster)
    sides: dict[str, list[list[int]]] = {name: [] for name in shares}
    owed = dict.fromkeys(shares, 0.0)
    for members in by_stratum.values():
        # Single rows come last, to correct the imbalance that large clusters leave.
        members.sort(key=len, reverse=True)
        for cluster in members:
            for name, share in shares.items():
                owed[name] += share * len(cluster)
            side = max(owed, key=lambda name: owed[name])
            owed[side] -= len(cluster)
            sides[side].append(cluster)
    for side_clusters in sides.values():
        if not side_clusters:
            fullest = max(sides.values(), key=len)
            side_clusters.append(fullest.pop(fullest.index(min(fullest, key=len))))
    return {name: [index for cluster in dealt for index in cluster] for name, dealt in sides.items()}
