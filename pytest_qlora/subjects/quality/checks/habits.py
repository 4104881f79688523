"""Turns the verdict of `does_not_regress` into a verdict on a habit."""

from pytest_qlora.core.rows import evenly
from pytest_qlora.core.text import count, signed
from pytest_qlora.core.verdict import Verdict, Violation
from pytest_qlora.subjects.quality.checks.figures import side_by_side
from pytest_qlora.subjects.quality.descriptions import HABITS
from pytest_qlora.subjects.quality.evidence import CohortScores

_FEWEST_ROWS = 40
"""With fewer rows than this, even a perfect adapter could not pass a limit of 0.10.

An inconclusive verdict on so few rows becomes "not applicable", since the base hardly has the habit.
"""
_SHOWN = 3
USUAL_CAUSE = "The usual cause: "


def as_habit(verdict: Verdict, cohort: CohortScores, limit: float, rule: str) -> Verdict:
    """Reword a cohort's verdict with the habit's own phrases, and add the usual cause if the habit is lost."""
    habit, rows = HABITS[cohort.habit or ""], len(cohort.pairs)
    lost = [pair for pair in cohort.pairs if pair.delta < 0]
    among = f"of {count(rows, 'row')} {habit.rows}"
    if limit >= 1:
        return not_applicable(
            cohort, f"the limit of {limit:g} allows any loss, and {habit.broken} on {len(lost):,} {among}"
        )
    if verdict.status == "inconclusive" and rows < _FEWEST_ROWS and not cohort.has_more_rounds:
        return not_applicable(cohort, f"too few rows {habit.rows}: {rows}")
    if not verdict.figures:
        return verdict

    change = signed(verdict.figures["delta"], *verdict.figures["interval"])
    found = f"{habit.broken} on {len(lost):,}" if verdict.fails else f"{habit.kept} on {rows - len(lost):,}"
    before, verdict.summary = verdict.summary, f"{cohort.name}: {found} {among}, {change}; {rule}"

    def reworded(old: Violation) -> Violation:
        return Violation(code=old.code, message=old.message.replace(before, verdict.summary))

    verdict.violations = list(map(reworded, verdict.violations))
    verdict.doubt = verdict.doubt and reworded(verdict.doubt)
    verdict.details = side_by_side(evenly(lost, _SHOWN), len(lost), "more row")
    if verdict.fails:
        verdict.details += [
            f"{USUAL_CAUSE}{habit.usual_cause}.",
            f'If this is intended, raise the limit of "{cohort.habit}" in the contract; a limit of 1 allows any loss.',
        ]
    return verdict


def not_applicable(cohort: CohortScores, why: str) -> Verdict:
    """Return a verdict that does not block promotion, and that the receipt lists as not verified."""
    summary = f"{cohort.name}: {why}"
    return Verdict(summary, applies=False, unverified=[summary])
