"""The evidence of the rank-frontier contract."""

from statistics import fmean

from pytest_qlora.core.frozen import Frozen


class Arm(Frozen):
    """The peak memory and scores of a brief training at one rank."""

    rank: int
    peak_bytes: int
    fits: bool = True
    scores: dict[str, list[list[float]]]
    """Scores by cohort, seed and row. Empty if training at this rank ran out of memory."""

    def mean(self, cohort: str) -> float:
        return fmean(score for seed in self.scores[cohort] for score in seed)


class Frontier(Frozen):
    """The results of the same brief training at several ranks."""

    chosen_rank: int
    steps: int
    seeds: list[int]
    arms: list[Arm]
    """One arm for each rank, in ascending order."""
    validation_cohorts: list[str]
    """The cohorts that were scored on validation rows.

    The others were scored on the rows that decide promotion, so they are shown but cannot justify a rank.
    """
    score_ranges: dict[str, tuple[float, float]] = {}
    groups: dict[str, list[str | None]] = {}
    """The group of each row, by cohort. Rows in the same group are not independent."""
