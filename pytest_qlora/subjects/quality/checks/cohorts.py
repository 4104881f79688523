"""The checks that compare the adapter's scores on a cohort with the base's scores, or with a limit for each row."""

import math

from pytest_qlora.core.checking import check, refuse_negative
from pytest_qlora.core.errors import BadInput
from pytest_qlora.core.text import count, signed, some_of
from pytest_qlora.core.verdict import Verdict, Violation
from pytest_qlora.subjects.quality.checks.figures import (
    allowed_error,
    paired_scores,
    rows_that_would_decide,
    scorer_figures,
    side_by_side,
    slice_table,
    with_cut_answers_right,
)
from pytest_qlora.subjects.quality.checks.habits import as_habit, not_applicable
from pytest_qlora.subjects.quality.checks.scorecard import error_lines, scorecard
from pytest_qlora.subjects.quality.descriptions import BY_LOGITS, passing_verb, what_it_measures
from pytest_qlora.subjects.quality.evidence import STARTER_APPLIES_FROM, CohortScores, Pair

__all__ = ["does_not_regress", "improves", "passes_every_row"]

_MAX_LEAKED_SHARE = 0.10
"""The largest share of a cohort that may be training rows. Public splits share a few rows by accident."""
_FAILING_SHARE = 0.25
"""A base that passes less than this share of the rows fails the cohort, however small the limit is."""


@check
def improves(cohort: CohortScores, *, by_at_least: float) -> Verdict:
    """Check that the adapter gains at least `by_at_least` over the base on held-out rows.

    The whole 95% interval of the gain must be at or above the limit.
    """
    refuse_negative(by_at_least=by_at_least)
    verdict = _compare(cohort, by_at_least, "gain", "too_small", f"the gain must be at least {by_at_least:g}")
    seen = len(cohort.pairs) - len(cohort.held_out)
    if seen > _MAX_LEAKED_SHARE * len(cohort.pairs):
        message = f"{seen} of the {len(cohort.pairs)} rows of {cohort.name} are training rows, which cannot show a gain"
        verdict.violations.insert(0, Violation(code="gain.not_held_out", message=message))
    if verdict.figures:
        card = scorecard(cohort)
        verdict.figures |= card.figures()
        verdict.details = error_lines(cohort, card) + (slice_table(cohort)[1] if cohort.slice_by else [])
    return verdict


@check
def does_not_regress(cohort: CohortScores, *, by_more_than: float) -> Verdict:
    """Check that the adapter loses at most `by_more_than` against the base on held-out rows.

    The whole 95% interval of the change must be at or above minus the limit. `cohort` may also be a habit. The check is
    not applicable to a starter that the base fails, or to a habit that the base shows on too few rows.
    """
    refuse_negative(by_more_than=by_more_than)
    rule = f"the loss may be at most {by_more_than:g}"
    verdict = _compare(cohort, -by_more_than, "regression", "breach", rule)
    verdict = (
        as_habit(verdict, cohort, by_more_than, rule)
        if cohort.habit
        else _as_protected_cohort(verdict, cohort, by_more_than)
    )
    return _losses_as_warnings(verdict, rule) if cohort.single_purpose and verdict.applies else verdict


@check
def passes_every_row(cohort: CohortScores, *, score_at_least: float) -> Verdict:
    """Check that the adapter reaches this score on every row of the cohort, including rows that were trained on.

    This proves nothing about rows outside the cohort.
    """
    lowest, highest = cohort.score_range
    if not lowest < score_at_least <= highest:
        raise BadInput(f"score_at_least must be above {lowest:g} and at most {highest:g}, not {score_at_least:g}")
    pairs = cohort.pairs
    failed = [pair for pair in pairs if not score_at_least <= pair.adapter.score < math.inf]
    verdict = Verdict(
        f"{len(failed):,} of {count(len(pairs), 'row')} of {cohort.name} score below {score_at_least:g}; no row may",
        violations=[Violation(code="candidate.contradicts_recipe", message=found) for found in cohort.conflicts],
        details=side_by_side(failed, len(failed), "more failure"),
        figures={"rows": len(pairs), "failed_lines": [pair.line for pair in failed]},
        undecided=[cohort.name] * cohort.has_more_rounds,
    )
    if failed:
        too = sum(pair.base.score < score_at_least for pair in failed)
        message = f"{verdict.summary} (the base fails {too:,} of them too)"
        verdict.violations.append(Violation(code="rows.failed", message=message))
    elif not pairs:
        verdict.doubt = Violation(code="evidence.empty", message=f"{cohort.name} has no rows")
    elif cohort.has_more_rounds:
        verdict.doubt = Violation(code="evidence.empty", message=f"{cohort.name} has rows that were not scored")
    return verdict


def screen_scores(cohort: CohortScores) -> tuple[Verdict, bool]:
    """Start a verdict with the problems that do not depend on a limit, such as NaN scores or no held-out rows.

    Also return whether the scores are fit to be compared with a limit.
    """
    pairs = cohort.held_out
    verdict = Verdict(
        f"{cohort.title} could not be judged",
        violations=[Violation(code="candidate.contradicts_recipe", message=found) for found in cohort.conflicts],
        warnings=_warnings(cohort),
        unverified=cohort.caveats,
    )
    if not pairs:
        verdict.doubt = Violation(code="evidence.empty", message=f"{cohort.name} has no held-out rows")
        verdict.undecided = [cohort.name] * cohort.has_more_rounds
    elif broken := [pair for pair in pairs if not math.isfinite(pair.base.score)]:
        verdict.doubt = _not_finite(f"the {cohort.other_side}", cohort, broken)
    elif broken := [pair for pair in pairs if not math.isfinite(pair.adapter.score)]:
        verdict.violations.append(_not_finite("the adapter", cohort, broken))
    else:
        return verdict, True
    return verdict, False


def _compare(cohort: CohortScores, limit: float, family: str, breach: str, rule: str) -> Verdict:
    """Compare the adapter's change in score with `limit`.

    `family` and `breach` are the two halves of the violation code, and `rule` states the limit in words.
    """
    verdict, usable = screen_scores(cohort)
    if usable:
        _fill_verdict(verdict, cohort, limit, family, breach, rule)
    return verdict


def _fill_verdict(verdict: Verdict, cohort: CohortScores, limit: float, family: str, breach: str, rule: str) -> None:
    pairs = cohort.held_out
    scores = paired_scores(cohort)
    low, high = scores.interval(1 - allowed_error(cohort.round))
    rows = count(len(pairs), "row") + f" in {count(len(scores.clusters), 'group')}" * (scores.method == "clustered")
    figures, note = scorer_figures(cohort)
    verdict.summary = (
        f"{signed(scores.mean, low, high)} on {cohort.title}, "
        f"from {cohort.base_score:.3f} to {cohort.adapter_score:.3f} over {rows}{note} "
        f"({what_it_measures(cohort.scorer)}); {rule}"
    )
    verdict.figures = {
        "rows": len(pairs),
        "base": cohort.base_score,
        "adapter": cohort.adapter_score,
        "delta": scores.mean,
        "interval": [low, high],
        "method": scores.method,
        "groups": len(scores.clusters),
    } | figures
    if cohort.round:
        verdict.figures["round"] = cohort.round.model_dump()
    verdict.details = _disagreements(cohort)
    if cohort.slice_by:
        verdict.figures["slices"], table = slice_table(cohort)
        verdict.details += table
    if cuts := _cuts_that_matter(cohort, limit, (low, high), against_regression=family == "regression"):
        clause, more_rows_may_decide = cuts
        verdict.undecided = [cohort.name] * (cohort.has_more_rounds and more_rows_may_decide)
        message = f"{verdict.summary}; but {clause}, and that could explain it; raise or remove max_new_tokens"
        verdict.doubt = Violation(code=f"{family}.inconclusive", message=message)
    elif high < limit:
        verdict.violations.append(Violation(code=f"{family}.{breach}", message=verdict.summary))
    elif low < limit and cohort.has_more_rounds:
        verdict.undecided = [cohort.name]
        verdict.doubt = Violation(
            code=f"{family}.inconclusive", message=f"{verdict.summary}; more rounds remain to be scored"
        )
    elif low < limit:
        needed = verdict.figures["rows_to_decide"] = scores.rows_to_decide(limit, 1 - allowed_error(cohort.round))
        message = f"{verdict.summary}; {rows_that_would_decide(needed)}"
        verdict.doubt = Violation(code=f"{family}.inconclusive", message=message)


def _cuts_that_matter(
    cohort: CohortScores, limit: float, interval: tuple[float, float], *, against_regression: bool
) -> tuple[str, bool] | None:
    """Find out whether answers that were cut at the token limit could have changed the verdict.

    If so, return a clause that describes them, and whether more rows might still decide the check. Otherwise return
    None.
    """
    low, high = interval
    if low < limit <= high:
        return None
    held = low >= limit
    other, clause = with_cut_answers_right(cohort, "base" if held else "adapter", against_regression=against_regression)
    if not clause:
        return None
    low, high = paired_scores(other).interval(1 - allowed_error(cohort.round))
    return None if (low >= limit if held else high < limit) else (clause, low < limit <= high)


def _as_protected_cohort(verdict: Verdict, cohort: CohortScores, limit: float) -> Verdict:
    """Complete a protected cohort's verdict: check its slices, and say if the base has too little to protect."""
    if cohort.starter and not cohort.starter.applies:
        passed = f"{passing_verb(cohort.scorer)} {cohort.starter.passed:.0f} of {cohort.starter.rows}"
        why = f"the base {passed}, under {STARTER_APPLIES_FROM:.0%}, so there is too little to protect"
        return not_applicable(cohort, why)
    if verdict.figures:
        if not cohort.starter:
            _warn_if_base_fails(verdict, cohort, limit)
        verdict.violations += _breached_slices(cohort, limit)
    return verdict


def _losses_as_warnings(verdict: Verdict, rule: str) -> Verdict:
    """Turn losses into warnings, for a single-purpose adapter. Other violations, such as NaN logits, still block."""
    losses = [found for found in verdict.violations if found.code.startswith("regression.")]
    verdict.violations = [found for found in verdict.violations if found not in losses]
    verdict.warnings += losses
    verdict.summary = verdict.summary.replace(rule, "not required of a single-purpose adapter")
    verdict.doubt, verdict.undecided, verdict.applies = None, [], False
    return verdict


def _warn_if_base_fails(verdict: Verdict, cohort: CohortScores, limit: float) -> None:
    if _protects_nothing(cohort, limit):
        message = f"the {cohort.other_side} itself scores only {cohort.base_score:.3f} on {cohort.name}"
        message += ", so there is little to lose"
        verdict.warnings.append(Violation(code="regression.protects_nothing", message=message))
        verdict.summary += "; the base fails this cohort, so it protects nothing"
    elif unprotected := [value for value, part in cohort.slices.items() if _protects_nothing(part, limit)]:
        message = f"the base itself fails {count(len(unprotected), 'slice')} of {cohort.name}: {some_of(unprotected)}"
        verdict.warnings.append(Violation(code="regression.slice_protects_nothing", message=message))


def _protects_nothing(cohort: CohortScores, limit: float) -> bool:
    """Return whether the base scores so low that the cohort could hardly show a regression."""
    lowest, highest = cohort.score_range
    pass_fail = {pair.base.score for pair in cohort.held_out} <= {lowest, highest}
    room = cohort.base_score - lowest
    return room <= limit or (pass_fail and room < _FAILING_SHARE * (highest - lowest))


def _breached_slices(cohort: CohortScores, limit: float) -> list[Violation]:
    """Return a violation for each slice that clearly loses more than the limit.

    Any one slice can fail the check, so the error rate is divided among the slices (the Bonferroni correction).
    """
    slices, found = with_cut_answers_right(cohort, "adapter", against_regression=True)[0].slices, []
    for part in slices.values():
        if part.held_out and (scores := paired_scores(part)).mean < -limit:
            low, high = scores.interval(1 - allowed_error(cohort.round) / len(slices))
            if high < -limit:
                message = f"{signed(scores.mean, low, high)} on {part.name}"
                message += f" over {count(len(part.held_out), 'row')}; the loss may be at most {limit:g}"
                found.append(Violation(code="regression.slice_breach", message=message))
    return found


def _not_finite(who: str, cohort: CohortScores, broken: list[Pair]) -> Violation:
    where = f"{count(len(broken), 'row')} of {cohort.name}, first on line {broken[0].line}"
    return Violation(code="evidence.not_finite", message=f"the logits or the score of {who} are not finite on {where}")


def _warnings(cohort: CohortScores) -> list[Violation]:
    slow = sorted({way.path for way in cohort.decoding.values() if way.path.startswith("generate")})
    found = [Violation(code="cohort.slow_path", message=f"{cohort.name} was scored with plain {way}") for way in slow]
    if seen := len(cohort.pairs) - len(cohort.held_out):
        message = f"{count(seen, 'row')} of {cohort.name} left out for being in the training data too"
        found.append(Violation(code="cohort.seen_in_training", message=message))
    if long := [pair.line for pair in cohort.pairs if pair.past_context]:
        message = f"{count(len(long), 'row')} of {cohort.name} past the base's context, first on line {long[0]}"
        found.append(Violation(code="cohort.past_context", message=f"{message}; a server would refuse such a row"))
    lost_and_cut = [pair for pair in cohort.held_out if pair.delta < 0 and pair.adapter.truncated]
    if lost_and_cut and cohort.scorer not in BY_LOGITS and not cohort.habit:
        early = any(0 < pair.adapter.tokens < cohort.max_new_tokens for pair in lost_and_cut)
        budget = "answer_tokens" if early else f"max_new_tokens = {cohort.max_new_tokens}"
        message = (
            f"{count(len(lost_and_cut), 'losing answer')} on {cohort.name} cut at {budget}; "
            "truncation can look like regression"
        )
        found.append(Violation(code="cohort.truncated", message=message))
    if clause := with_cut_answers_right(cohort, "base", against_regression=False)[1]:
        found.append(Violation(code="cohort.truncated", message=f"on {cohort.name}, {clause}"))
    return found


def _disagreements(cohort: CohortScores) -> list[str]:
    """Show the rows on which the two scores differ: the largest losses first, and then the largest gains."""
    differing = sorted((p for p in cohort.held_out if p.delta), key=lambda p: (p.delta > 0, -abs(p.delta), p.line))
    # A row can be shown only if the adapter generated or chose an answer for it.
    readable = [pair for pair in differing if pair.adapter.text is not None or pair.adapter.chosen_text]
    return side_by_side(readable, len(differing), "more disagreement", other=cohort.other_side)
