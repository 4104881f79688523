"""`checks.reaches`."""

import json
import math

import pytest
from scipy import stats

from pytest_qlora import checks
from pytest_qlora.core.errors import BadInput
from tests.subjects.quality.test_cohort_checks import codes, cohort
from tests.subjects.quality.test_task_scoring import cohort_of


def scoring(right, rows):
    return cohort((right, 0, 1, {}), (rows - right, 0, 0, {}))


@pytest.mark.parametrize(
    ("right", "status"), [(93, "held"), (92, "inconclusive"), (77, "violated"), (78, "inconclusive")]
)
def test_the_whole_interval_decides(right, status):
    verdict = checks.reaches(scoring(right, 100), at_least=0.85)
    exact = stats.binomtest(right, 100).proportion_ci()
    assert (verdict.status, verdict.figures["interval"]) == (status, pytest.approx([exact.low, exact.high]))


@pytest.mark.parametrize("rows", [20, 63, 200])
def test_an_adapter_at_the_floor_seldom_passes(rows):
    passing_verb = [right for right in range(rows + 1) if checks.reaches(scoring(right, rows), at_least=0.8)]
    assert passing_verb
    assert stats.binom.pmf(passing_verb, rows, 0.8).sum() <= 0.025


def test_a_lost_class_cannot_hide_in_the_mean():
    scores = cohort_of("a" * 200 + "b" * 10, "a" * 210)
    assert checks.reaches(scores, at_least=0.9)
    verdict = checks.reaches(scores, at_least=0.9, each_class_at_least=0.6)
    assert codes(verdict.violations) == ["floor.class"]
    assert "on b over 10 rows" in verdict.violations[0].message


def test_a_class_too_small_to_tell_holds_it_back():
    verdict = checks.reaches(cohort_of(*["a" * 200 + "b" * 3] * 2), each_class_at_least=0.6)
    assert (verdict.status, verdict.doubt.code) == ("inconclusive", "floor.inconclusive")
    assert "on b over 3 rows" in verdict.doubt.message


def test_many_classes_at_the_floor_do_not_cry_wolf():
    """2 of 10 alone would be clearly under 0.6, but among 50 such classes one is bound to fall so low."""
    references = [f"c{at}" for at in range(50) for _ in range(10)]
    answers = ["c1"] * 8 + references[8:]
    assert checks.reaches(cohort_of(references, answers), each_class_at_least=0.6).status == "inconclusive"


def test_each_field_has_the_floor():
    references = [json.dumps({"intent": "ab"[at % 2], "amount": at}) for at in range(60)]
    answers = [json.dumps({"intent": "ab"[at % 2], "amount": 0}) for at in range(60)]
    scores = cohort_of(references, answers, "json_match")
    assert checks.reaches(scores, each_class_at_least=0.8)
    (violation,) = checks.reaches(scores, each_field_at_least=0.5).violations
    assert (violation.code, "on amount" in violation.message) == ("floor.field", True)


def test_copies_and_training_rows_are_no_evidence():
    copies = cohort(*((20, 0, 1, {"group": str(at)}) for at in range(5)))
    trained = cohort((5, 0, 1, {}), (100, 0, 1, {"seen_in_training": True}))
    assert [checks.reaches(scores, at_least=0.8).status for scores in (copies, trained)] == ["inconclusive"] * 2


def test_a_score_that_is_not_finite_reaches_nothing():
    verdict = checks.reaches(cohort((99, 0, 1, {}), (1, 0, math.nan, {})), at_least=0.5)
    assert codes(verdict.violations) == ["evidence.not_finite"]


@pytest.mark.parametrize(
    ("limits", "cause"),
    [
        ({}, "needs a floor"),
        ({"at_least": 85}, "between 0 and 1"),
        ({"at_least": math.nan}, "a finite number"),
        ({"each_class_at_least": 0.5}, "needs classes"),
        ({"each_field_at_least": 0.5}, "needs JSON objects"),
    ],
)
def test_a_floor_that_means_nothing_is_refused(limits, cause):
    with pytest.raises(BadInput, match=cause):
        checks.reaches(scoring(9, 10), **limits)


@pytest.fixture
def floored(router, qlora):
    router.use()
    router.save()
    floors = ("--at-least", 0.6, "--each-class-at-least", 0.4, "--each-field-at-least", 0.6)
    assert qlora("add", "task-floor", *floors).code == 0
    router.recipe["gate"]["require"] = ["task-floor"]
    return router


def test_added_floors_hold_and_their_controls_are_caught(floored, qlora):
    outcome = floored.run()
    results = outcome.receipt["predicate"]["results"]
    assert [result["status"] for result in results] == ["held", "caught", "caught", "caught"], outcome.text
    assert {result["message"].partition(":")[0] for result in results[1:]} == {
        "floor.overall",
        "floor.class",
        "floor.field",
    }
    assert qlora("verify").code == 0


@pytest.mark.hand_made
def test_the_controls_escape_where_no_floor_is_held(floored, monkeypatch):
    monkeypatch.setattr("pytest_qlora.subjects.quality.checks.floors._apply_floor", lambda *_: None)
    results = floored.run().receipt["predicate"]["results"]
    assert [result["status"] for result in results] == ["held", "escaped", "escaped", "escaped"]
