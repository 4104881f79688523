"""Choosing the interval for paired or unpaired scores, and estimating how many rows would decide a limit."""

import functools
import math
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from statistics import fmean, stdev

from scipy.special import stdtrit

from pytest_qlora.stats.intervals import bounded_mean_interval, paired_binary_interval

MOST_ROWS = 100_000

_melded = functools.lru_cache(maxsize=1024)(paired_binary_interval)  # Small slices repeat the same few counts.


@dataclass(frozen=True)
class Unpaired:
    """One model's scores. For independent pass/fail rows, the interval is the Clopper-Pearson interval."""

    values: Sequence[float]
    score_range: tuple[float, float] = (0.0, 1.0)
    groups: Sequence[Hashable | None] = ()

    @property
    def mean(self) -> float:
        return fmean(self.values)

    def interval(self, confidence: float = 0.95, *, copies: float = 1) -> tuple[float, float]:
        clusters = _clusters(self.groups, len(self.values))
        means, sizes = [fmean(self.values[at] for at in rows) for rows in clusters], list(map(len, clusters))
        return bounded_mean_interval(means, *self.score_range, confidence, weights=sizes, copies=copies)

    def rows_to_decide(self, limit: float, confidence: float = 0.95) -> int | None:
        return _rows_to_decide(len(self.values), limit, functools.partial(self.interval, confidence))


@dataclass(frozen=True)
class Paired:
    """Two models' scores on the same rows. The interval is for the mean of `after` minus `before`."""

    before: Sequence[float]
    after: Sequence[float]
    score_range: tuple[float, float] = (0.0, 1.0)
    groups: Sequence[Hashable | None] = ()
    """Each row's group, or None. A group's rows keep their weight in the mean, but count as one observation."""

    @functools.cached_property
    def clusters(self) -> list[list[int]]:
        return _clusters(self.groups, len(self.before))

    @property
    def method(self) -> str:
        if len(self.clusters) < len(self.before):
            return "clustered"
        return "melded" if self.is_pass_fail else "gaffke"

    @property
    def deltas(self) -> list[float]:
        return [after - before for before, after in zip(self.before, self.after, strict=True)]

    @property
    def mean(self) -> float:
        return fmean(self.deltas)

    @property
    def is_pass_fail(self) -> bool:
        return {*self.before, *self.after} <= set(self.score_range)

    def interval(self, confidence: float = 0.95, *, copies: float = 1) -> tuple[float, float]:
        deltas, span = self.deltas, self.score_range[1] - self.score_range[0]
        if self.method == "clustered":
            before, after = (
                [fmean(side[i] for i in rows) for rows in self.clusters] for side in (self.before, self.after)
            )
            means, sizes = Paired(before, after, self.score_range), [len(rows) for rows in self.clusters]
            if len(set(sizes)) == 1:
                return means.interval(confidence, copies=copies)
            return bounded_mean_interval(means.deltas, -span, span, confidence, weights=sizes, copies=copies)
        if not self.is_pass_fail:
            return bounded_mean_interval(deltas, -span, span, confidence, copies=copies)
        wins, losses = sum(delta > 0 for delta in deltas), sum(delta < 0 for delta in deltas)
        low, high = _melded(wins * copies, losses * copies, len(deltas) * copies, confidence)
        return low * span, high * span

    def rows_to_decide(self, limit: float, confidence: float = 0.95) -> int | None:
        """Estimate how many such rows would put the whole interval on one side of `limit`; None if over MOST_ROWS."""
        return _rows_to_decide(len(self.before), limit, functools.partial(self.interval, confidence))


def lower_bound_over_seeds(gains: Sequence[float], confidence: float) -> float:
    """Return the lower end of Student's t interval for the mean gain, given one gain per seed."""
    spread = stdev(gains) / math.sqrt(len(gains))
    return fmean(gains) - float(stdtrit(len(gains) - 1, (1 + confidence) / 2)) * spread


def _clusters(groups: Sequence[Hashable | None], rows: int) -> list[list[int]]:
    """List the row indices of each group. A row without a group is a cluster of its own."""
    found: dict[Hashable, list[int]] = {}
    for index, group in enumerate(groups or [None] * rows):
        found.setdefault(index if group is None else (group,), []).append(index)
    return list(found.values())


def _rows_to_decide(rows: int, limit: float, interval: Callable[..., tuple[float, float]]) -> int | None:
    def decides(size: int) -> bool:
        low, high = interval(copies=size / rows)
        return low >= limit or high < limit

    too_few, enough = rows, max(MOST_ROWS, rows)
    if not decides(enough):
        return None
    while enough - too_few > max(1, too_few // 100):
        middle = max(too_few + 1, math.isqrt(too_few * enough))
        too_few, enough = (too_few, middle) if decides(middle) else (middle, enough)
    return enough
