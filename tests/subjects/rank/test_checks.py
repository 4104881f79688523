"""The verdicts on the rank frontier."""

import math

import pytest

from pytest_qlora import checks
from pytest_qlora.core.errors import BadInput
from pytest_qlora.subjects.rank.evidence import Arm
from tests.support.evidence import frontier
from tests.support.verdicts import STEP, codes_or_doubt, said

ARMS = [(8, 10.8, 781), (16, 15.6, 847), (64, 19.9, 850)]


@pytest.mark.parametrize(("rank", "expected"), [(8, []), (16, []), (64, ["rank.unjustified"])])
def test_with_one_point_of_noise_r16_ships_and_r64_is_refused(rank, expected):
    verdict = checks.justifies_rank(frontier(rank, ARMS), on="task", noise=0.01)
    assert codes_or_doubt(verdict) == expected
    assert verdict.figures["justified_ranks"] == [8, 16]
    assert "+0.014" in str(verdict)  # 6.6 points for 4.8 GB


def test_a_gain_within_seed_noise_justifies_nothing():
    steady, erratic = (16, 15.6, 840, 850, 845), (16, 15.6, 960, 770, 805)
    assert checks.justifies_rank(frontier(16, [(8, 10.8, 781, 780, 779), steady]), on="task", noise=0.01)
    assert not checks.justifies_rank(frontier(16, [(8, 10.8, 781, 780, 779), erratic]), on="task", noise=0.01)


def test_a_gain_in_one_group_of_rows_justifies_nothing():
    lucky = [f"group {row // 100}" for row in range(1000)]
    grouped = frontier(16, [(8, 10.8, 700), (16, 15.6, 800)])
    assert checks.justifies_rank(grouped, on="task", noise=0.01)
    assert not checks.justifies_rank(grouped.model_copy(update={"groups": {"task": lucky}}), on="task", noise=0.01)


def test_a_poor_middle_rank_does_not_justify_a_high_one():
    arms = [(8, 10.8, 850), (16, 15.6, 700), (64, 19.9, 850)]
    assert codes_or_doubt(checks.justifies_rank(frontier(64, arms), on="task", noise=0.01)) == ["rank.unjustified"]


def test_rank_is_not_chosen_on_the_rows_that_gate_promotion():
    verdict = checks.justifies_rank(frontier(16, ARMS, validation=()), on="task", noise=0.01)
    assert codes_or_doubt(verdict) == ["rank.no_validation_rows"]


@pytest.mark.parametrize(
    ("arms", "noise", "expected"),
    [
        ([(8, 1, 500), (16, 2, 750)], 0.25 - STEP, ""),
        ([(8, 1, 500), (16, 2, 750)], 0.25, "unjustified"),
        ([(8, 1, 500), (16, 2, 505)], 0, "unjustified"),
        ([(8, 1, 500), (16, 2, 506)], 0, ""),
        ([(4, 1, 750), (8, 1, 500), (16, 2, 750)], 0, "unjustified"),
        ([(8, 1, 500, 500), (16, 2, 700, 750)], 0, "unjustified"),
        ([(8, 1, 500, 500), (16, 2, 700, 730)], 0, ""),
        ([(8, 1, 500)], 0, "?empty"),
    ],
)
def test_rank(arms, noise, expected):
    assert said(checks.justifies_rank(frontier(16, arms), on="task", noise=noise)) == expected


def test_any_named_cohort_may_justify_a_rank_and_they_share_the_error():
    def verdict(gained):
        one = frontier(16, [(8, 1, 500), (16, 2, 500 + gained)], ["task", "flat"])
        arms = [arm.model_copy(update={"scores": arm.scores | {"flat": [[1] * 9]}}) for arm in one.arms]
        return said(checks.justifies_rank(one.model_copy(update={"arms": arms}), on=["flat", "task"], noise=0))

    assert (verdict(6), verdict(7)) == ("unjustified", "")


def test_a_frontier_that_cannot_be_judged_is_inconclusive():
    def verdict(scores, on="task", **changes):
        arms = [Arm(rank=8, peak_bytes=1, scores={"task": [[1]]}), Arm(rank=16, peak_bytes=1, scores={"task": scores})]
        found = frontier(8, [(8, 1, 1)]).model_copy(update={"arms": arms} | changes)
        return said(checks.justifies_rank(found, on=on, noise=0))

    assert [verdict(scores) for scores in ([[1]], [], [[]], [[math.nan]])] == ["", "?empty", "?empty", "?not_finite"]
    assert verdict([[1]], validation_cohorts=[]) == "?no_validation_rows"
    for on, cause in (([], "names no cohort"), ("other", "has no cohort")):
        with pytest.raises(BadInput, match=cause):
            verdict([[1]], on)
