"""The same brief training at several ranks."""

from statistics import fmean

from pytest_qlora.core.frozen import Frozen


class Arm(Frozen):
    rank: int
    peak_bytes: int
    fits: bool = True
    scores: dict[str, list[list[float]]]
    """By cohort, seed and row. Empty for a rank that the measuring device has no room to train."""

    def mean(self, cohort: str) -> float:
        return fmean(score for seed in self.scores[cohort] for score in seed)


class Frontier(Frozen):
    chosen_rank: int
    steps: int
    seeds: list[int]
    arms: list[Arm]
    """By ascending rank."""
    validation_cohorts: list[str]
    """Those scored on validation rows. The others were scored on rows that gate promotion, and only inform."""
    score_ranges: dict[str, tuple[float, float]] = {}
    groups: dict[str, list[str | None]] = {}
    """By cohort and row. Rows that share one are not independent."""
