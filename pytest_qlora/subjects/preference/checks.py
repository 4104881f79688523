"""Check that a judge model, or human reviewers, prefer the candidate's answers to the base's.

Here, and in the messages, a judge's or a reviewer's choice between two answers is also called a verdict.
"""

from collections import Counter
from collections.abc import Sequence
from statistics import fmean

from pytest_qlora.core.checking import check, refuse_negative
from pytest_qlora.core.errors import BadInput
from pytest_qlora.core.text import count, excerpt
from pytest_qlora.core.verdict import Verdict, Violation
from pytest_qlora.stats.intervals import bounded_mean_interval
from pytest_qlora.subjects.preference.evidence import Judged, JudgedMatchup, Mark, Matchup, Reviewed, Sheet, SheetItem

__all__ = ["judge_prefers", "reviewers_prefer"]

Span = tuple[float, float]
"""The lowest and the highest score that a pair could have. They differ only if a choice or a rating is missing."""

_FIRST_ANSWERS_SCORE = {"first": 1.0, "better": 1.0, "tie": 0.5, "second": 0.0, "worse": 0.0}
_POSITION_BIAS_WARNING = 0.2
"""Warn if the judge picks one position this much more often than the other, as a share of its readable replies."""
_LOSSES_SHOWN = 3


def _estimate(spans: Sequence[Span], weights: Sequence[float], bounds: Span) -> tuple[float, float, float]:
    """Return the mean score, and the low and high ends of its interval.

    A missing score counts as the worst possible for the low end, and as the best possible for the high end.
    """
    low = bounded_mean_interval([least for least, _ in spans], *bounds, weights=weights)[0]
    high = bounded_mean_interval([most for _, most in spans], *bounds, weights=weights)[1]
    return fmean([fmean(span) for span in spans], weights), low, high


def _validate_win_rate(limit: float) -> None:
    if not 0 < limit < 1:
        raise BadInput(f"win_rate_at_least is a share between 0 and 1, such as 0.6, not {limit:g}")


def _tally(spans: Sequence[Span]) -> dict[str, int]:
    """Count the adapter's wins, ties and losses. A pair with a missing choice is not counted."""
    scores = [least for least, most in spans if least == most]
    return {"wins": sum(s > 0.5 for s in scores), "ties": scores.count(0.5), "losses": sum(s < 0.5 for s in scores)}


def _loss_lines(matchups: Sequence[Matchup], spans: Sequence[Span]) -> list[str]:
    """Show the first few pairs that the adapter lost, each with its prompt and both answers."""
    lost = [matchup for matchup, (_, most) in zip(matchups, spans, strict=True) if most < 0.5]
    lines = []
    for matchup in lost[:_LOSSES_SHOWN]:
        lines.append(f"lost on {matchup.source}, line {matchup.line}: {excerpt(matchup.prompt)}")
        lines += [f"  base     {excerpt(matchup.base_text)}", f"  adapter  {excerpt(matchup.adapter_text)}"]
    return lines + [f"and {len(lost) - _LOSSES_SHOWN:,} more in the receipt"] * (len(lost) > _LOSSES_SHOWN)


def _judges_span(matchup: JudgedMatchup) -> Span:
    """Return the adapter's score on one pair, averaged over both orders: 1 for a win, 0.5 for a tie, 0 for a loss."""
    if matchup.base_first is None or matchup.adapter_first is None:
        return 0.5, 0.5
    second, first = matchup.base_first.pick, matchup.adapter_first.pick
    least = ((_FIRST_ANSWERS_SCORE[first] if first else 0) + (1 - _FIRST_ANSWERS_SCORE[second] if second else 0)) / 2
    return least, least + [first, second].count(None) / 2


@check
def judge_prefers(judge: Judged, *, win_rate_at_least: float) -> Verdict:
    """Check that the whole 95% interval of the adapter's win rate is at or above the limit. A tie is half a win."""
    _validate_win_rate(win_rate_at_least)
    if not (matchups := judge.matchups):
        return Verdict("nothing was judged", doubt=Violation(code="evidence.empty", message="no prompt is held out"))
    spans = [_judges_span(matchup) for matchup in matchups]
    rate, low, high = _estimate(spans, [1] * len(spans), (0, 1))
    asked = [(m.base_first, m.adapter_first) for m in matchups if m.base_first and m.adapter_first]
    picks = Counter(reply.pick for both in asked for reply in both)
    unreadable, replies = picks[None], 2 * len(asked)
    bias = (picks["first"] - picks["second"]) / (replies - unreadable or 1)
    by_position = sum(one.pick == other.pick in ("first", "second") for one, other in asked)
    verdict = Verdict(
        f"win rate {rate:.1%} ({low:.1%} to {high:.1%}) over {count(len(matchups), 'pair')}, "
        f"position bias {bias:+.0%}, {unreadable:,} of {count(replies, 'verdict')} unreadable; "
        f"the win rate must be at least {win_rate_at_least:.0%}",
        details=_loss_lines(matchups, spans),
        figures={"pairs": len(matchups), "win_rate": rate, "interval": [low, high], "position_bias": bias}
        | {"decided_by_position": by_position, "unreadable": unreadable, "same_answers": len(matchups) - len(asked)}
        | _tally(spans),
    )
    if abs(bias) >= _POSITION_BIAS_WARNING and by_position:
        message = f"{judge.judge} picked the same position in both orders on {by_position:,} of {len(asked):,} pairs"
        verdict.warnings.append(Violation(code="judge.position_bias", message=f"{message}; those count as ties"))
    if unreadable:
        first = next(reply.text for both in asked for reply in both if reply.pick is None)
        message = f"no verdict could be read from {unreadable:,} of the judge's replies, such as {excerpt(first)}"
        verdict.warnings.append(Violation(code="judge.unreadable", message=message))

    # If position decided every pair, or both models always gave the same answer, more pairs could never show a win.
    # That is a violation, and not an inconclusive result.
    if high < win_rate_at_least or (by_position == len(asked) and win_rate_at_least > 0.5):
        why = " (only position decided)" if asked else " (base and adapter gave the same answers)"
        message = verdict.summary + why * (by_position == len(asked))
        verdict.violations.append(Violation(code="judge.win_rate", message=message))
        # Only real losses can bring the high end below 0.5. Ties, position bias and unreadable replies cannot.
        # Evidence without a baseline is from a receipt older than `judge.worse`, which must still verify.
        if high < 0.5 and judge.baseline:
            lost = f"{verdict.figures['losses']:,} of {count(len(matchups), 'pair')}"
            message = f"the adapter lost {lost}: {judge.judge} prefers the {judge.baseline}'s answers"
            verdict.violations.append(Violation(code="judge.worse", message=message))
    elif low < win_rate_at_least:
        best_case_low = bounded_mean_interval([most for _, most in spans], 0, 1)[0]
        if unreadable and (best_case_low >= win_rate_at_least or unreadable > replies / 2):
            fix = "use a stronger judge, or raise judge.max_tokens"
            verdict.doubt = Violation(code="judge.unreadable", message=f"{verdict.summary}; {fix}")
        else:
            verdict.doubt = Violation(code="judge.inconclusive", message=f"{verdict.summary}; raise judge.rows")
    return verdict


@check
def reviewers_prefer(review: Reviewed, *, win_rate_at_least: float, rating_loss_at_most: float) -> Verdict:
    """Check that the reviewers prefer the adapter's answers, and do not rate them much lower on any criterion.

    The whole 95% interval of the win rate, and of each criterion's change in points, must be within its limit.
    """
    _validate_win_rate(win_rate_at_least)
    refuse_negative(rating_loss_at_most=rating_loss_at_most)
    sheet = review.sheet
    if sheet and (mismatch := _sheet_mismatch(review, sheet)):
        return Verdict(mismatch, [Violation(code="review.other_adapter", message=mismatch)])
    numbers = range(1, len(sheet.items) + 1 if sheet else 1)
    marks = [[given.items[n] for given in review.reviewers.values() if n in given.items] for n in numbers]
    if sheet is None or not any(marks):
        message = "there are no verdicts on this adapter; " + (
            "bring them in with `qlora review --import FILE`" if sheet else "`qlora review` makes the sheet"
        )
        message += f" ({count(review.other_sheets, 'sheet')} for other adapters or settings)" * bool(
            review.other_sheets
        )
        return Verdict(message, doubt=Violation(code="review.no_verdicts", message=message))

    items, weights, missing = sheet.items, [item.weight for item in sheet.items], marks.count([])
    spans = [_reviewers_span(item, given) for item, given in zip(items, marks, strict=True)]
    rate, low, high = _estimate(spans, weights, (0, 1))
    line = f"win rate {rate:.1%} ({low:.1%} to {high:.1%}) over {len(items) - missing:,} of {count(len(items), 'item')}"
    line += f" and {count(len(review.reviewers), 'reviewer')}; it must be at least {win_rate_at_least:.0%}"
    figures = {"items": len(items), "missing": missing, "win_rate": rate, "interval": [low, high]}
    verdict = Verdict(line, figures=figures | _tally(spans) | {"criteria": {}, "strata": {}})
    judged = [("review.win_rate", line, low, high, win_rate_at_least)]

    for name in sheet.criteria:
        changes = [_rating_change_span(item, given, name) for item, given in zip(items, marks, strict=True)]
        change, low, high = _estimate(changes, weights, (-4, 4))
        line = (
            f"{name}: {change:+.2f} points ({low:+.2f} to {high:+.2f}); the loss may be at most {rating_loss_at_most:g}"
        )
        verdict.figures["criteria"][name] = {"change": change, "interval": [low, high]}
        verdict.details.append(line)
        judged.append(("review.rating", line, low, high, -rating_loss_at_most))
    for name in sorted({item.stratum for item in items}):
        tally = _tally([span for item, span in zip(items, spans, strict=True) if item.stratum == name])
        verdict.figures["strata"][name] = tally
        verdict.details.append("automatic score {}: {wins} won, {ties} tied, {losses} lost".format(name, **tally))
    verdict.details += _loss_lines(items, spans)

    fix = f"no verdict yet on {count(missing, 'item')}" if missing else "raise review.rows"
    for code, line, low, high, limit in judged:
        if high < limit:
            verdict.violations.append(Violation(code=code, message=line))
        elif low < limit and verdict.doubt is None:
            verdict.doubt = Violation(code="review.inconclusive", message=f"{line}; {fix}")
    return verdict


def _sheet_mismatch(review: Reviewed, sheet: Sheet) -> str | None:
    """Return why the sheet or a reviewer's marks do not belong to this adapter and base, or None if they do."""
    if sheet.adapter_digest != review.adapter_digest:
        return f"the sheet was made for adapter {sheet.adapter_digest[:12]}, and this is {review.adapter_digest[:12]}"
    if sheet.base_fingerprint != review.base_fingerprint:
        return f"the sheet was made on base {sheet.base_fingerprint[:12]}, and this is {review.base_fingerprint[:12]}"
    for reviewer, marks in review.reviewers.items():
        if marks.sheet != review.sheet_id:
            return f'the verdicts of "{reviewer}" are on sheet {marks.sheet}, and this adapter\'s is {review.sheet_id}'
    return None


def _reviewers_span(item: SheetItem, marks: Sequence[Mark]) -> Span:
    """Return the adapter's score on one item, averaged over its reviewers."""
    if not marks:
        return 0, 1
    for_a = fmean(_FIRST_ANSWERS_SCORE[mark.a_is] for mark in marks)
    score = for_a if item.adapter_is_a else 1 - for_a
    return score, score


def _rating_change_span(item: SheetItem, marks: Sequence[Mark], criterion: str) -> Span:
    """Return by how many points the reviewers rated the adapter's answer above the base's, on average."""
    leads = [mark.ratings[criterion][0] - mark.ratings[criterion][1] for mark in marks if criterion in mark.ratings]
    if not leads:
        return -4, 4
    change = fmean(leads) if item.adapter_is_a else -fmean(leads)
    return change, change
