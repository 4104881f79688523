"""Ranks adapters and baselines by their scores on one task."""

import math
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, Literal

from pytest_qlora.stats.paired import Paired, Unpaired
from pytest_qlora.subjects.quality.checks.scorecard import Scorecard, scorecard
from pytest_qlora.subjects.quality.evidence import CohortScores


@dataclass(frozen=True)
class Entry:
    """One adapter or baseline in a comparison. The kind "against" is an adapter that was given as a baseline."""

    name: str
    kind: Literal["adapter", "against", "few-shot", "base"]
    scores: CohortScores
    """The entry's answers are in each pair's `adapter` field, whatever its kind. All entries have the same rows."""
    folder: Path | None = None
    step: int | None = None

    @cached_property
    def score(self) -> Unpaired:
        """The mean score with its interval. A row on which the logits were not finite counts as wrong."""
        pairs = self.scores.held_out
        values = [pair.adapter.score if math.isfinite(pair.adapter.score) else 0.0 for pair in pairs]
        return Unpaired(values, groups=[pair.group for pair in pairs])

    @cached_property
    def card(self) -> Scorecard:
        return scorecard(self.scores)

    def gain_over(self, other: "Entry") -> Paired:
        return Paired(other.score.values, self.score.values, groups=self.score.groups)


def best_of(entries: list[Entry]) -> Entry:
    """Return the entry with the highest score.

    A tie goes to the option that needs the least change: the base, then the few-shot prompt, then a baseline adapter,
    then the earliest checkpoint.
    """
    return max(
        entries, key=lambda entry: (entry.score.mean, ("adapter", "against", "few-shot", "base").index(entry.kind))
    )


def figures_of(entry: Entry, best: Entry) -> dict[str, Any]:
    """Return the entry's line of the comparison table, as flat JSON data."""
    (low, high), change = entry.score.interval(), entry.gain_over(best)
    behind = (0.0, 0.0) if entry is best else change.interval()
    return {
        "name": entry.name,
        "kind": entry.kind,
        "path": entry.folder and str(entry.folder),
        "step": entry.step,
        "score": entry.score.mean,
        "low": low,
        "high": high,
        "against_best": change.mean,
        "against_best_low": behind[0],
        "against_best_high": behind[1],
        "too_close": entry is not best and behind[1] >= 0,
        "macro_f1": entry.card.macro_f1,
        "unknown_labels": entry.card.unknown.total() if entry.card.classes else None,
        "valid_json": entry.card.valid_json,
    }
