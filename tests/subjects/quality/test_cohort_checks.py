"""Slices, clusters and the every-row check."""

import math

import numpy as np
import pytest

from pytest_qlora import checks
from pytest_qlora.core.errors import BadInput
from pytest_qlora.core.recipe import CohortTable
from pytest_qlora.core.rows import Row
from pytest_qlora.stats.intervals import bounded_mean_interval
from pytest_qlora.stats.paired import Paired
from pytest_qlora.subjects.quality.checks.figures import calibration_error
from pytest_qlora.subjects.quality.evidence import Answer, CohortScores, Pair
from pytest_qlora.subjects.quality.measure.samples import Sample, groups_of


def cohort(*parts, slice_by=None):
    """Each part is (rows, base score, adapter score, the pairs' other fields)."""
    pairs = [
        Pair(line=1, prompt="p", base=Answer(score=before, text="b"), adapter=Answer(score=after, text="a"), **more)
        for rows, before, after, more in parts
        for _ in range(rows)
    ]
    return CohortScores(
        name="c", scorer="exact", pairs=pairs, max_new_tokens=8, batch_size=8, leakage_checked=True, slice_by=slice_by
    )


def codes(found):
    return [item.code for item in found]


def test_a_lost_slice_cannot_hide_in_the_mean():
    scores = cohort((425, 1, 1, {"slice": "rest"}), (25, 1, 0, {"slice": "\x1b[2J"}), slice_by="type")
    assert checks.does_not_regress(scores.model_copy(update={"slice_by": None}), by_more_than=0.1)
    verdict = checks.does_not_regress(scores, by_more_than=0.1)
    assert codes(verdict.violations) == ["regression.slice_breach"]
    assert verdict.figures["slices"]["rest"]["rows"] == 425
    assert "\x1b" not in str(verdict)
    assert checks.does_not_regress(scores.slices["rest"], by_more_than=0.1)


def test_a_slice_too_small_to_tell_blocks_nothing():
    scores = cohort((200, 1, 1, {"slice": "a"}), (1, 1, 0, {"slice": "b"}), (9, 0, 0, {"slice": "c"}), slice_by="type")
    verdict = checks.does_not_regress(scores, by_more_than=0.1)
    assert verdict
    assert codes(verdict.warnings) == ["regression.slice_protects_nothing"]


@pytest.mark.parametrize(("passed", "flagged"), [(0, True), (24, True), (25, False)])
def test_a_cohort_that_the_base_fails_is_flagged(passed, flagged):
    verdict = checks.does_not_regress(cohort((passed, 1, 1, {}), (100 - passed, 0, 0, {})), by_more_than=0.05)
    assert codes(verdict.warnings) == ["regression.protects_nothing"] * flagged


def test_copies_of_a_row_are_no_more_evidence_than_the_row():
    once = checks.does_not_regress(cohort((10, 1, 1, {})), by_more_than=0.1)
    copied = checks.does_not_regress(cohort(*((20, 1, 1, {"group": str(n)}) for n in range(10))), by_more_than=0.1)
    assert (copied.status, copied.figures["interval"]) == ("inconclusive", once.figures["interval"])
    assert "200 rows in 10 groups" in copied.summary


def test_a_large_group_keeps_its_weight():
    verdict = checks.does_not_regress(cohort((200, 1, 1, {}), (100, 1, 0, {"group": "g"})), by_more_than=0.1)
    assert verdict.figures["delta"] == pytest.approx(-1 / 3)
    assert not verdict


def test_groups_come_from_a_column_and_from_repeated_prompts():
    given = [("a", {"group": 1}), ("b", {"group": "1"}), ("c", {}), ("c", {"group": 2}), ("d", {"group": 3})]
    rows = [Row(messages=[{"role": "user", "content": prompt}], columns=columns) for prompt, columns in given]
    assert groups_of(Sample("c", CohortTable(data="d"), rows)) == ["group 1", "group 1", "group 2", "group 2", None]


def test_equal_weights_change_nothing():
    values = [0, 0.5, 1, 1, 1, 0.25]
    assert bounded_mean_interval(values, 0, 1, weights=[3] * 6) == pytest.approx(
        bounded_mean_interval(values, 0, 1), abs=1e-6
    )


@pytest.mark.slow
def test_clusters_keep_the_promised_error_where_rows_alone_do_not():
    """Whole groups of 1 to 12 rows are lost, one in ten: a true loss as large as the limit."""
    random, passed = np.random.default_rng(0), {"clusters": 0, "rows": 0}
    for _ in range(400):
        groups = np.repeat(np.arange(60), random.integers(1, 13, 60))
        after = (random.random(60) > 0.1)[groups].astype(float).tolist()
        passed["clusters"] += Paired([1.0] * len(after), after, groups=groups.tolist()).interval()[0] >= -0.1
        passed["rows"] += Paired([1.0] * len(after), after).interval()[0] >= -0.1
    print(passed)
    assert passed["clusters"] <= 0.025 * 400 < passed["rows"]


@pytest.mark.parametrize(("last", "status"), [(0.8, "held"), (0.799, "violated"), (math.nan, "violated")])
def test_one_row_fails_the_every_row_check_even_if_it_was_trained_on(last, status):
    scores = cohort((999, 0, 1, {}), (1, 0, last, {"seen_in_training": True}))
    verdict = checks.passes_every_row(scores, score_at_least=0.8)
    assert (verdict.status, codes(verdict.violations)) == (status, ["rows.failed"] * (status != "held"))


def test_the_every_row_check_needs_rows_and_a_limit_that_can_fail():
    assert checks.passes_every_row(cohort(), score_at_least=1).status == "inconclusive"
    with pytest.raises(BadInput):
        checks.passes_every_row(cohort((1, 1, 1, {})), score_at_least=0)


def test_calibration_error_weighs_each_bin_by_its_rows():
    assert calibration_error([0.95, 1.0, 0.55, 0.55], [1, 0, 1, 1]) == pytest.approx((0.95 + 0.9) / 4)
