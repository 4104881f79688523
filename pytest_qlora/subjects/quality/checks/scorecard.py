"""Breaks down an adapter's mistakes by class, by JSON field and by row."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import asdict, dataclass
from statistics import fmean
from typing import Any

from pytest_qlora.core.text import count, excerpt, some_of
from pytest_qlora.subjects.quality.checks.figures import side_by_side
from pytest_qlora.subjects.quality.evidence import CohortScores, Pair

_SHOWN = 3


@dataclass(frozen=True)
class ClassScore:
    rows: int
    precision: float
    """0 for a class that the adapter never names, as in scikit-learn."""
    recall: float
    f1: float


@dataclass(frozen=True)
class Scorecard:
    """Classification and JSON figures for the adapter's answers on held-out rows."""

    rows: int
    classes: dict[str, ClassScore]
    """The score of each class in the references, lowest recall first. Empty if answers name no class."""
    counts: Counter[tuple[str, str | None]]
    """The confusion matrix: rows by (right class, named class). None means an unknown class or no class."""
    unknown: Counter[str]
    """How often the adapter named each class that no row has."""
    fields: dict[str, float]
    """Each JSON field's accuracy over the rows whose reference has that field, lowest first."""
    valid_json: float | None
    """The share of answers that are valid JSON. None if the answers are not scored as JSON."""
    invalid_json: int
    """How many answers are invalid JSON. A few among thousands would be rounded away in `valid_json`."""

    @property
    def macro_f1(self) -> float | None:
        return fmean(score.f1 for score in self.classes.values()) if self.classes else None

    @property
    def confusions(self) -> list[tuple[str, str, int]]:
        """Each (right class, named class, count) where one known class was mistaken for another, commonest first."""
        found = [(right, said, times) for (right, said), times in self.counts.items() if said not in (right, None)]
        return sorted(((right, said or "", times) for right, said, times in found), key=lambda each: -each[2])

    def figures(self) -> dict[str, Any]:
        found: dict[str, Any] = {"valid_json": self.valid_json} if self.valid_json is not None else {}
        found |= {"fields": self.fields} if self.fields else {}
        if self.classes:
            found |= {"macro_f1": self.macro_f1, "unknown_labels": self.unknown.total()}
            found["classes"] = {name: asdict(score) for name, score in self.classes.items()}
        return found

    def lines(self) -> Iterator[str]:
        if self.valid_json is not None:
            fields = some_of((f"{label(name)} {share:.3f}" for name, share in self.fields.items()), 6)
            invalid = f" ({self.invalid_json:,} invalid)" * bool(self.invalid_json)
            yield f"valid JSON {self.valid_json:.3f}{invalid}" + f"; right by field: {fields}" * bool(fields)
        if not self.classes:
            return
        unknown = some_of(excerpt(name, 30) for name, _ in self.unknown.most_common())
        line = f"macro-F1 {self.macro_f1:.3f} over {len(self.classes):,} classes; "
        line += f"{self.unknown.total():,} of {count(self.rows, 'answer')} with an unknown label"
        yield f"{line}: {unknown}" if unknown else line
        weak = [(name, score) for name, score in self.classes.items() if score.recall < 1][:_SHOWN]
        if weak:
            shown = (f"{label(name)} {s.recall:.2f} of {s.rows:,} (precision {s.precision:.2f})" for name, s in weak)
            yield f"lowest recall: {', '.join(shown)}"
        if confusions := self.confusions[:_SHOWN]:
            yield "confused: " + ", ".join(f"{label(right)} as {label(said)} ({n:,})" for right, said, n in confusions)


def scorecard(cohort: CohortScores) -> Scorecard:
    pairs = cohort.held_out
    names_classes = cohort.class_field or any(pair.adapter.answer_class is not None for pair in pairs)
    counts = Counter(
        (pair.reference_class, None if pair.adapter.unknown_class else pair.adapter.answer_class)
        for pair in pairs
        if names_classes and pair.reference_class is not None
    )
    due = Counter(right for right, _ in counts.elements())
    named = Counter(pair.adapter.answer_class for pair in pairs)
    classes = {
        name: ClassScore(rows, hits / (named[name] or 1), hits / rows, 2 * hits / (rows + named[name]))
        for name, rows in due.items()
        for hits in [counts[name, name]]
    }
    fields = {name: fmean(pair.adapter.fields[name] for pair in rows) for name, rows in rows_by_field(pairs).items()}
    valid = [pair.adapter.valid_json for pair in pairs if pair.adapter.valid_json is not None]
    return Scorecard(
        rows=len(pairs),
        classes=dict(sorted(classes.items(), key=lambda item: (item[1].recall, -item[1].rows))),
        counts=counts,
        unknown=Counter(pair.adapter.answer_class or "" for pair in pairs if pair.adapter.unknown_class),
        fields=dict(sorted(fields.items(), key=lambda item: item[1])),
        valid_json=fmean(valid) if valid else None,
        invalid_json=valid.count(False),
    )


def errors(cohort: CohortScores) -> list[Pair]:
    """Return the rows that the adapter gets wrong.

    One row of each kind of mistake comes first, with the commonest kind at the top. The other rows follow.
    """

    def kind(pair: Pair) -> object:
        return pair.reference_class, pair.adapter.answer_class

    wrong = [pair for pair in cohort.held_out if not pair.adapter.score >= cohort.score_range[1]]
    wrong.sort(key=lambda pair: (pair.delta >= 0, pair.adapter.score, pair.delta))
    times, firsts = Counter(map(kind, wrong)), {kind(pair): pair for pair in reversed(wrong)}
    return sorted(wrong, key=lambda pair: (firsts[kind(pair)] is not pair, -times[kind(pair)]))


def error_lines(cohort: CohortScores, card: Scorecard, rest: str = " in the receipt") -> list[str]:
    """Return the scorecard's lines and a few wrong answers. `rest` says where to find the other wrong answers."""
    wrong = errors(cohort)
    readable = [pair for pair in wrong if pair.adapter.text is not None or pair.adapter.chosen_text]
    return [
        *card.lines(),
        *side_by_side(readable, len(wrong), "more error", _SHOWN, other=cohort.other_side, rest=rest),
    ]


def rows_by_field(pairs: list[Pair]) -> dict[str, list[Pair]]:
    found: dict[str, list[Pair]] = {}
    for pair in pairs:
        for name in pair.adapter.fields:
            found.setdefault(name, []).append(pair)
    return found


def label(name: str) -> str:
    """Return a name that is short and safe to print, without quotation marks."""
    return excerpt(name, 50)[1:-1]
