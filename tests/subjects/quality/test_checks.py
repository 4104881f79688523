"""The verdicts on cohorts: gains, regressions, habits and floors."""

import math

import pytest
from scipy.stats import binomtest

from pytest_qlora import checks
from pytest_qlora.core.checking import Growing, check
from pytest_qlora.core.errors import BadInput
from pytest_qlora.core.verdict import Verdict, Violation
from pytest_qlora.stats import paired_binary_interval
from pytest_qlora.stats.paired import Unpaired
from pytest_qlora.subjects.quality.checks.figures import paired_scores
from pytest_qlora.subjects.quality.evidence import Answer, BaseTally, CohortScores, Pair, Round
from tests.support.evidence import cohort
from tests.support.verdicts import STEP, codes_or_doubt, said


def test_the_whole_interval_decides():
    low, high = paired_binary_interval(1, 13, 30)
    scores = cohort((1, 0, 1), (13, 1, 0), (16, 1, 1))
    statuses = [checks.does_not_regress(scores, by_more_than=-at).status for at in (low, low + 1e-6, high, high + 1e-6)]
    assert statuses == ["held", "inconclusive", "inconclusive", "violated"]


def test_a_breach_shows_truncation_and_keeps_text_harmless():
    text = str(checks.does_not_regress(cohort((30, 1, 0)), by_more_than=0.1))
    assert text.startswith("regression.breach: -1.000")
    assert '"a" [truncated]' in text
    assert "cohort.truncated" in text
    assert "\x1b" not in text


@pytest.mark.parametrize(
    ("scores", "status", "code"),
    [
        (cohort(), "inconclusive", "evidence.empty"),
        (cohort((99, 0, 1), (1, 0, math.nan)), "violated", "evidence.not_finite"),
        (cohort((99, 0, 1), (1, 0, math.inf)), "violated", "evidence.not_finite"),
        (cohort((99, 0, 1), (1, math.nan, 1)), "inconclusive", "evidence.not_finite"),
    ],
)
def test_nan_and_empty_scores_never_hold(scores, status, code):
    for verdict in (checks.improves(scores, by_at_least=0.1), checks.does_not_regress(scores, by_more_than=0.1)):
        assert (verdict.status, codes_or_doubt(verdict)) == (status, [code])


def test_rows_seen_in_training_prove_nothing():
    assert checks.improves(cohort((100, 0, 1), seen=10), by_at_least=0.1).figures["rows"] == 90
    assert codes_or_doubt(checks.improves(cohort((100, 0, 1), seen=10), by_at_least=0.1)) == []
    assert codes_or_doubt(checks.improves(cohort((100, 0, 1), seen=11), by_at_least=0.1)) == ["gain.not_held_out"]


@pytest.mark.parametrize("limit", [math.nan, -0.1])
def test_a_senseless_limit_is_refused(limit):
    with pytest.raises(BadInput):
        checks.does_not_regress(cohort((100, 1, 1)), by_more_than=limit)


EARLY = Round(number=1, of=2)
RIGHT, WRONG = Answer(score=1, text="right", tokens=4), Answer(score=0, text="wrong", tokens=4)
CUT = Answer(score=0, text="on and", truncated=True, unfinished=True, tokens=8)


def scores(*groups, **fields):
    """Each group is (rows, the base's answer, the adapter's), and then may have further fields of its pairs."""
    each = [group[1:] for group in groups for _ in range(group[0])]
    pairs = [
        Pair(line=line, prompt="p", base=base, adapter=adapter, **dict(*more))
        for line, (base, adapter, *more) in enumerate(each)
    ]
    plain = {"name": "c", "scorer": "exact", "max_new_tokens": 8, "batch_size": 8, "leakage_checked": True}
    return CohortScores(pairs=pairs, **plain | fields)


def loss(cohort, limit=0.1):
    """Without warnings."""
    return said(checks.does_not_regress(cohort, by_more_than=limit)).partition("~")[0].strip()


@pytest.mark.parametrize(("passed", "status"), [(29, "not_applicable"), (30, "violated")])
def test_a_starter_counts_if_the_base_passes_enough_of_it(passed, status):
    lost = scores((64, RIGHT, WRONG), starter=BaseTally(passed=passed, rows=100))
    assert checks.does_not_regress(lost, by_more_than=0.1).status == status


def test_a_single_purpose_adapter_may_lose_but_not_break():
    lost = checks.does_not_regress(scores((64, RIGHT, WRONG), single_purpose=True), by_more_than=0.1)
    assert (lost.status, said(lost)) == ("not_applicable", "~breach")
    assert loss(scores((64, RIGHT, Answer(score=math.nan)), single_purpose=True)) == "not_finite"


@pytest.mark.parametrize(
    ("groups", "limit", "more", "expected"),
    [
        ([(64, RIGHT, RIGHT)], 0.1, {}, "held"),
        ([(64, RIGHT, WRONG)], 0.5, {}, "violated"),
        ([(64, RIGHT, WRONG)], 1, {}, "not_applicable"),
        ([(10, RIGHT, WRONG)], 0.1, {}, "violated"),
        ([(39, RIGHT, RIGHT)], 0.01, {}, "not_applicable"),
        ([(40, RIGHT, RIGHT)], 0.01, {}, "inconclusive"),
        ([(39, RIGHT, RIGHT)], 0.01, {"round": EARLY}, "inconclusive"),
        ([(64, RIGHT, CUT)], 0.1, {}, "violated"),
        ([(64, RIGHT, Answer(score=math.nan))], 0.1, {}, "violated"),
    ],
)
def test_a_habit(groups, limit, more, expected):
    assert checks.does_not_regress(scores(*groups, scorer="habit:stops", **more), by_more_than=limit).status == expected


def test_slices_share_the_error():
    def sliced(lost):
        return scores((20, RIGHT, lost, {"slice": "a"}), (900, RIGHT, RIGHT, {"slice": "b"}), slice_by="s")

    high = paired_binary_interval(0, 20, 20, 1 - 0.05 / 2)[1]
    assert [loss(sliced(WRONG), limit) for limit in (-high, -high - STEP)] == ["", "slice_breach"]
    assert loss(sliced(CUT)) == ""
    assert loss(sliced(CUT.model_copy(update={"open_thought": True}))) == "slice_breach"


@pytest.mark.parametrize(("base_tokens", "expected"), [(4, "breach"), (5, "?inconclusive")])
def test_a_thought_that_fills_the_room_is_the_harm_if_the_base_needed_half(base_tokens, expected):
    base, thinking = RIGHT.model_copy(update={"tokens": base_tokens}), CUT.model_copy(update={"open_thought": True})
    assert loss(scores((64, base, thinking))) == expected


def test_cut_answers_decide_nothing_that_their_ends_could_overturn():
    def gain(cohort, limit):
        return said(checks.improves(cohort, by_at_least=limit)).partition("~")[0].strip()

    low, high = paired_binary_interval(30, 0, 64)
    flattered = scores((30, WRONG, RIGHT), (34, CUT, RIGHT))
    assert [gain(flattered, limit) for limit in (low, low + STEP)] == ["", "?inconclusive"]
    hampered = scores((30, WRONG, CUT), (34, WRONG, WRONG))
    assert [gain(hampered, limit) for limit in (high, high + STEP)] == ["?inconclusive", "too_small"]
    just = paired_binary_interval(64, 0, 64)[0]
    assert gain(flattered, just) == "?inconclusive"
    assert gain(scores((64, WRONG, RIGHT), (1, RIGHT, CUT)), paired_binary_interval(64, 1, 65)[0]) == ""


def test_more_rows_are_asked_for_only_where_they_could_decide():
    def asks(limit, *groups, **more):
        return bool(checks.improves(scores(*groups, **{"round": EARLY} | more), by_at_least=limit).undecided)

    plain, flattered = [(30, WRONG, RIGHT), (34, RIGHT, RIGHT)], [(30, WRONG, RIGHT), (34, CUT, RIGHT)]
    low, high = paired_scores(scores(*plain)).interval(1 - 0.05 / 4)
    for groups in (plain, flattered):
        assert [asks(limit, *groups) for limit in (low, low + STEP, high, high + STEP)] == [False, True, True, False]
        assert not asks(0.5, *groups, round=None)
    assert asks(0.5, *plain, (20, WRONG, CUT), (20, WRONG, WRONG))
    assert not asks(0.5, *plain, (99, WRONG, CUT))
    close = [*plain, (64, WRONG, CUT)]
    assert asks(paired_scores(scores(*close)).interval(1 - 0.05 / 4)[1], *close)
    assert not asks(paired_scores(scores(*plain, (64, WRONG, RIGHT))).interval(1 - 0.05 / 4)[0], *close)


def test_two_thoughts_that_begin_alike_and_are_cut_say_nothing_of_the_answers():
    thinking = CUT.model_copy(update={"open_thought": True})
    assert [loss(scores((64, both, both))) for both in (CUT, thinking)] == ["", "?inconclusive"]


def test_a_check_takes_further_rounds_until_it_is_decided_or_violated():
    def rounds(first, **more):
        last = scores((900, RIGHT, RIGHT), round=Round(number=2, of=2))
        return checks.does_not_regress(
            scores(first, round=EARLY, **more).continued_by(lambda _: last), by_more_than=0.1
        )

    assert (rounds((9, RIGHT, RIGHT)).status, rounds((9, RIGHT, RIGHT)).figures["rows"]) == ("held", 900)
    assert rounds((99, RIGHT, RIGHT)).figures["rows"] == 99
    assert rounds((9, RIGHT, RIGHT), conflicts=["another rank"]).status == "violated"


def test_every_row():
    def every(*groups, **more):
        return said(checks.passes_every_row(scores(*groups, **more), score_at_least=1))

    assert (every((1, WRONG, RIGHT)), every((1, WRONG, RIGHT), round=EARLY)) == ("", "?empty")
    assert every((1, RIGHT, Answer(score=math.inf))) == "failed"


def test_a_floor_is_held_against_clopper_and_pearsons_interval():
    cohort = scores((40, WRONG, RIGHT), (10, WRONG, WRONG))
    low, high = Unpaired([1] * 40 + [0] * 10).interval()
    assert (low, high) == pytest.approx(tuple(binomtest(40, 50).proportion_ci()), abs=1e-6)
    found = [said(checks.reaches(cohort, at_least=at)) for at in (0, low, low + STEP, high, high + STEP, 1)]
    assert found == ["", "", "?inconclusive", "?inconclusive", "overall", "overall"]
    assert checks.reaches(cohort.model_copy(update={"round": EARLY}), at_least=0.8).undecided == ["c"]


def test_classes_stand_before_slices():
    cohort = scores((30, WRONG, WRONG, {"reference_class": "a", "slice": "s"}), (300, WRONG, RIGHT, {"slice": "s"}))
    assert said(checks.reaches(cohort, each_class_at_least=0.5)) == "class"


@pytest.mark.parametrize("limit", [math.nan, math.inf])
def test_a_limit_is_finite(limit):
    with pytest.raises(BadInput, match="finite"):
        checks.improves(scores((9, WRONG, RIGHT)), by_at_least=limit)


class Losses(Growing):
    lost: int


@check
def loses_nothing(losses):
    return Verdict("nothing lost", [Violation(code="mine.lost", message="lost")] * bool(losses.lost))


def test_a_violation_at_a_glance_needs_no_more_rows():
    glance = Losses(lost=1).as_a_glance(lambda: pytest.fail("the usual rows were measured"))
    assert [found.code for found in loses_nothing(glance).violations] == ["mine.lost"]


@pytest.mark.parametrize("lost", [0, 3])
def test_a_glance_without_a_violation_leaves_the_verdict_to_the_usual_rows(lost):
    usual = Losses(lost=lost)
    verdict = loses_nothing(Losses(lost=0).as_a_glance(lambda: usual))
    assert verdict.evidence is usual
    assert bool(verdict.violations) == bool(lost)
