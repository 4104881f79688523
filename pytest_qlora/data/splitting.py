"""Seeded, stratified splits in which no question is on two sides."""

import random
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np
from scipy.sparse import coo_array
from scipy.sparse.csgraph import connected_components

from pytest_qlora.core.errors import BadInput
from pytest_qlora.core.rows import Row, normalized
from pytest_qlora.core.text import count, excerpt, nearest
from pytest_qlora.data.reading.records import key_of
from pytest_qlora.data.repeats import is_label
from pytest_qlora.data.similarity import near_pairs, signatures


@dataclass(frozen=True)
class Split:
    parts: dict[str, list[Row]]
    strata: int
    near_duplicates_together: bool
    """False where so many rows are alike that keeping them together would leave nothing to split."""


def column_of(rows: Sequence[Row], name: str) -> list[str]:
    values = []
    for row in rows:
        fields = {key_of(key): value for key, value in row.columns.items()}
        if key_of(name) not in fields:
            raise BadInput(f"line {row.line} has no column {excerpt(name)}{nearest(name, row.columns)}")
        values.append(normalized(str(fields[key_of(name)])))
    return values


def labels_of(rows: Sequence[Row]) -> list[str]:
    """The answer where it is a class that several rows share; all other rows are one stratum."""
    answers = [normalized(row.reference or "") for row in rows]
    times = Counter(answers)
    return [answer if times[answer] > 2 and is_label(answer) else "" for answer in answers]


def split_rows(
    rows: Sequence[Row], shares: Mapping[str, float], strata: Sequence[str], groups: Sequence[str] | None, seed: int
) -> Split:
    """`shares` add up to 1. Rows with the same entry in `groups` stay together."""
    questions = [row.questions() or [""] for row in rows]
    last = {asked[-1]: index for index, asked in enumerate(questions) if asked[-1]}
    links = [(index, last[question]) for index, asked in enumerate(questions) for question in asked if question in last]
    leaders: dict[str, int] = {}
    links += [(index, leaders.setdefault(group, index)) for index, group in enumerate(groups or ())]
    near = near_pairs(signatures([asked[-1] for asked in questions])).tolist()
    strict, loose = _clusters(len(rows), links + near), _clusters(len(rows), links)
    # Rows written from one template are all near each other.
    together = max(map(len, strict)) <= max(*map(len, loose), 2, len(rows) * min(shares.values()) / 2)
    clusters = strict if together else loose
    if len(clusters) < len(shares):
        raise BadInput(f"{count(len(clusters), 'independent row')} cannot fill {len(shares)} splits")
    sides = _deal(clusters, shares, strata, random.Random(seed))
    return Split({name: [rows[i] for i in sorted(side)] for name, side in sides.items()}, len(set(strata)), together)


def _clusters(size: int, links: Sequence[Sequence[int]]) -> list[list[int]]:
    ends = np.array(links, dtype=np.int64).reshape(-1, 2)
    graph = coo_array((np.ones(len(ends)), (ends[:, 0], ends[:, 1])), shape=(size, size))
    members = defaultdict(list)
    for index, cluster in enumerate(connected_components(graph, directed=False)[1].tolist()):
        members[cluster].append(index)
    return list(members.values())


def _deal(
    clusters: list[list[int]], shares: Mapping[str, float], strata: Sequence[str], generator: random.Random
) -> dict[str, list[int]]:
    """Each cluster goes to the side that is owed most. Debts carry from one stratum to the next, so totals hold."""
    generator.shuffle(clusters)
    by_stratum = defaultdict(list)
    for cluster in clusters:
        by_stratum[Counter(strata[index] for index in cluster).most_common(1)[0][0]].append(cluster)
    sides: dict[str, list[list[int]]] = {name: [] for name in shares}
    owed = dict.fromkeys(shares, 0.0)
    for members in by_stratum.values():
        members.sort(key=len, reverse=True)  # Single rows come last, to even out what large clusters leave.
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
