"""The check that the adapter reaches a floor, whatever the base scores."""

from dataclasses import dataclass, replace

from pytest_qlora.core.checking import check
from pytest_qlora.core.errors import BadInput
from pytest_qlora.core.text import count, some_of
from pytest_qlora.core.verdict import Verdict, Violation
from pytest_qlora.stats.paired import Unpaired
from pytest_qlora.subjects.quality.checks.cohorts import screen_scores
from pytest_qlora.subjects.quality.checks.figures import allowed_error, rows_that_would_decide
from pytest_qlora.subjects.quality.checks.scorecard import error_lines, label, rows_by_field, scorecard
from pytest_qlora.subjects.quality.descriptions import what_it_measures
from pytest_qlora.subjects.quality.evidence import CohortScores, Pair

__all__ = ["reaches"]


@dataclass(frozen=True)
class _Part:
    """Rows whose mean score must reach a floor: a whole cohort, one class, or the rows that have one JSON field."""

    name: str
    pairs: list[Pair]
    scores: Unpaired

    def at_best(self, confidence: float) -> float:
        """Return the top of the interval, supposing that every answer cut at the token limit had been right."""
        top = self.scores.score_range[1]
        values = [
            top if pair.adapter.unfinished else value
            for pair, value in zip(self.pairs, self.scores.values, strict=True)
        ]
        return replace(self.scores, values=values).interval(confidence)[1]

    def describe(self, confidence: float) -> str:
        low, high = self.scores.interval(confidence)
        rows = count(len(self.pairs), "row")
        return f"{self.scores.mean:.3f} ({low:.3f} to {high:.3f}) on {label(self.name)} over {rows}"


@check
def reaches(
    cohort: CohortScores,
    *,
    at_least: float | None = None,
    each_class_at_least: float | None = None,
    each_field_at_least: float | None = None,
) -> Verdict:
    """Check that the adapter's score on held-out rows reaches each floor that is given.

    The whole 95% interval must be at or above the floor: overall, for each class, or for each JSON field.
    """
    given = {
        "at_least": at_least,
        "each_class_at_least": each_class_at_least,
        "each_field_at_least": each_field_at_least,
    }
    lowest, highest = cohort.score_range
    if all(limit is None for limit in given.values()):
        raise BadInput(f"reaches needs a floor: {', '.join(given)}")
    for name, limit in given.items():
        if limit is not None and not lowest <= limit <= highest:
            raise BadInput(f"{name} must lie between {lowest:g} and {highest:g}, as the scores do, not {limit:g}")
    verdict, usable = screen_scores(cohort)
    if not usable:
        return verdict

    whole, card = _part(cohort, cohort.name, cohort.held_out), scorecard(cohort)
    confidence = 1 - allowed_error(cohort.round)
    verdict.summary = f"{whole.describe(confidence)} ({what_it_measures(cohort.scorer)})"
    verdict.figures = {
        "rows": card.rows,
        "adapter": whole.scores.mean,
        "interval": list(whole.scores.interval(confidence)),
    }
    verdict.figures |= card.figures()
    verdict.details = error_lines(cohort, card)
    if at_least is not None:
        verdict.summary += f"; the score must be at least {at_least:g}"
        _apply_floor(verdict, cohort, [whole], at_least, "floor.overall", "the score")
    if each_class_at_least is not None:
        _apply_floor_to_each(verdict, cohort, _classes(cohort), each_class_at_least, "floor.class", "class")
        if absent := cohort.classes_without_reference:
            verdict.unverified.append(
                f"the floor of {some_of(map(label, absent))}: {cohort.name} has no held-out rows of these classes"
            )
    if each_field_at_least is not None:
        _apply_floor_to_each(verdict, cohort, _fields(cohort), each_field_at_least, "floor.field", "field")
    return verdict


def _apply_floor_to_each(
    verdict: Verdict, cohort: CohortScores, parts: list[_Part], limit: float, code: str, kind: str
) -> None:
    """Apply a floor to every class or field, and add the lowest of them to the verdict's summary."""
    confidence = 1 - allowed_error(cohort.round)
    parts = sorted(parts, key=lambda part: part.scores.mean)
    verdict.summary += f"; each {kind} must reach {limit:g}, and the lowest has {parts[0].describe(confidence)}"
    verdict.figures[f"{kind}_intervals"] = {part.name: list(part.scores.interval(confidence)) for part in parts}
    _apply_floor(verdict, cohort, parts, limit, code, f"each {kind} of {cohort.name}")


def _apply_floor(
    verdict: Verdict, cohort: CohortScores, parts: list[_Part], limit: float, code: str, what: str
) -> None:
    """Add a violation if any part is clearly below the floor, or a doubt if any part is undecided.

    A pass needs every part to pass, so there each interval may use the whole error rate. Any one part can cause a
    violation, so there the error rate is divided among the parts.
    """
    error, rule = allowed_error(cohort.round), f"{what} must be at least {limit:g}"
    short = [part for part in parts if part.scores.interval(1 - error)[0] < limit]
    shared = 1 - error / len(parts)
    if below := [part for part in short if part.at_best(shared) < limit]:
        others = f"; also below: {some_of(label(part.name) for part in below[1:])}" * (len(below) > 1)
        verdict.violations.append(Violation(code=code, message=f"{below[0].describe(shared)}; {rule}{others}"))
    elif short and verdict.doubt is None:
        first = short[0]
        if cohort.has_more_rounds:
            verdict.undecided, why = [cohort.name], "more rounds remain to be scored"
        elif cut := sum(pair.adapter.unfinished for pair in first.pairs):
            why = f"{count(cut, 'answer')} reached max_new_tokens = {cohort.max_new_tokens:,} unfinished"
        else:
            why = rows_that_would_decide(
                first.scores.rows_to_decide(limit, 1 - error if first.scores.mean >= limit else shared)
            )
        others = f"; also undecided: {some_of(label(part.name) for part in short[1:])}" * (len(short) > 1)
        verdict.doubt = Violation(
            code="floor.inconclusive", message=f"{first.describe(1 - error)}; {rule}; {why}{others}"
        )


def _part(cohort: CohortScores, name: str, pairs: list[Pair], field: str | None = None) -> _Part:
    values = [float(pair.adapter.fields[field]) if field else pair.adapter.score for pair in pairs]
    return _Part(name, pairs, Unpaired(values, cohort.score_range, [pair.group for pair in pairs]))


def _classes(cohort: CohortScores) -> list[_Part]:
    """Split the rows by class, so that each part's score is that class's recall. Without classes, split by slice."""
    found: dict[str, list[Pair]] = {}
    by_slice = all(pair.reference_class is None for pair in cohort.pairs)
    for pair in cohort.held_out:
        if (name := pair.slice if by_slice else pair.reference_class) is not None:
            found.setdefault(name, []).append(pair)
    if not found:
        raise BadInput(
            f"each_class_at_least needs classes, but the answers of {cohort.name} are not repeated labels; "
            "give the cohort a class_field (for JSON) or a slice_by"
        )
    return [_part(cohort, name, pairs, cohort.class_field) for name, pairs in found.items()]


def _fields(cohort: CohortScores) -> list[_Part]:
    if not (found := rows_by_field(cohort.held_out)):
        raise BadInput(
            f'each_field_at_least needs JSON objects as the answers of {cohort.name}, and the scorer "json_match"'
        )
    return [_part(cohort, name, pairs, name) for name, pairs in found.items()]
