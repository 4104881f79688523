"""The verdicts of a judge and of reviewers, where some are missing."""

import pytest

from pytest_qlora import checks
from pytest_qlora.core.errors import BadInput
from pytest_qlora.stats.intervals import bounded_mean_interval
from pytest_qlora.subjects.preference.evidence import Judged, JudgedMatchup, JudgeReply, Mark, Marks, Reviewed
from tests.subjects.preference.test_judge import FIRST, LOSS, TIE, UNREAD, WIN, verdict_on
from tests.subjects.preference.test_review import matchup, sheet_of
from tests.support.verdicts import STEP, said


def interval(least, most, *bounds):
    return [bounded_mean_interval(least, *bounds)[0], bounded_mean_interval(most, *bounds)[1]]


def test_an_unread_verdict_may_be_anything_and_equal_answers_tie():
    halves = verdict_on((20, ("second", None)), (20, (None, "second")))
    assert halves.figures["interval"] == pytest.approx(interval([0.5, 0] * 20, [1, 0.5] * 20, 0, 1))
    unasked = [JudgedMatchup(**dict(matchup()), base_first=one) for one in (None, JudgeReply(text="", pick="first"))]
    verdict = checks.judge_prefers(Judged(judge="j", matchups=unasked * 20), win_rate_at_least=0.3)
    assert (verdict.status, verdict.figures["ties"]) == ("held", 40)


@pytest.mark.parametrize(
    ("parts", "limit", "expected"),
    [
        ([(9, FIRST)], 0.5, "?inconclusive ~position_bias"),
        ([(9, FIRST)], 0.5 + STEP, "win_rate ~position_bias"),
        ([(2, FIRST), (8, TIE)], 0.5, "?inconclusive ~position_bias"),
        ([(1, FIRST), (9, TIE)], 0.5, "?inconclusive"),
        ([(20, WIN), (10, UNREAD)], 0.6, "?unreadable ~unreadable"),
        ([(5, WIN), (5, LOSS), (10, UNREAD)], 0.6, "?inconclusive ~unreadable"),
        ([(5, WIN), (5, LOSS), (11, UNREAD)], 0.6, "?unreadable ~unreadable"),
        ([(19, WIN), (5, LOSS), (1, UNREAD)], 0.6, "?inconclusive ~unreadable"),
    ],
)
def test_the_judge(parts, limit, expected):
    assert said(verdict_on(*parts, limit=limit)) == expected


@pytest.mark.parametrize("limit", [0, 1, 1.5])
def test_a_win_rate_lies_between_0_and_1(limit):
    with pytest.raises(BadInput, match="share"):
        verdict_on((9, WIN), limit=limit)


def test_reviewers_ties_count_half_and_a_missing_verdict_may_be_anything():
    sheet = sheet_of([(matchup(), 1)] * 40)
    marks = Marks(sheet=sheet.id, items=dict.fromkeys(range(1, 31), Mark(a_is="tie", ratings={"right": (3, 3)})))
    review = Reviewed(adapter_digest="a", base_fingerprint="b", sheet=sheet, sheet_id=sheet.id, reviewers={"r": marks})

    def verdict(rate, loss=4):
        return checks.reviewers_prefer(review, win_rate_at_least=rate, rating_loss_at_most=loss)

    figures, ties = verdict(0.5).figures, [0.5] * 30
    assert figures["interval"] == pytest.approx(interval(ties + [0] * 10, ties + [1] * 10, 0, 1))
    change = figures["criteria"]["right"]["interval"]
    assert change == pytest.approx(interval([0] * 30 + [-4] * 10, [0] * 30 + [4] * 10, -4, 4))
    low, high = figures["interval"]
    found = [said(verdict(rate)) for rate in (low, low + STEP, high, high + STEP)]
    assert found == ["", "?inconclusive", "?inconclusive", "win_rate"]
    assert figures["criteria"]["right"]["change"] == 0
