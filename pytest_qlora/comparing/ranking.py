"""Adapters and baselines in order of their scores on one task."""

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
    name: str
    kind: Literal["adapter", "against", "few-shot", "base"]
    scores: CohortScores
    """Its answers stand in each pair's `adapter`. All entries have the same rows."""
    folder: Path | None = None
    step: int | None = None

    @cached_property
    def level(self) -> Unpaired:
        """A row on which its logits were not finite counts as wrong."""
        pairs = self.scores.held_out
        values = [pair.adapter.score if math.isfinite(pair.adapter.score) else 0.0 for pair in pairs]
        return Unpaired(values, groups=[pair.group for pair in pairs])

    @cached_property
    def card(self) -> Scorecard:
        return scorecard(self.scores)

    def over(self, other: "Entry") -> Paired:
        return Paired(other.level.values, self.level.values, groups=self.level.groups)


def best_of(entries: list[Entry]) -> Entry:
    """A tie goes to what is there already, and among checkpoints to the earliest."""
    return max(
        entries, key=lambda entry: (entry.level.mean, ("adapter", "against", "few-shot", "base").index(entry.kind))
    )


def figures_of(entry: Entry, best: Entry) -> dict[str, Any]:
    """One line of the table, as flat JSON data."""
    (low, high), change = entry.level.interval(), entry.over(best)
    behind = (0.0, 0.0) if entry is best else change.interval()
    return {
        "name": entry.name,
        "kind": entry.kind,
        "path": entry.folder and str(entry.folder),
        "step": entry.step,
        "score": entry.level.mean,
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
