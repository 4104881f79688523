"""Checks at the limit, just past it, and on NaN and empty evidence."""

import math

import pytest

from pytest_qlora import GiB, checks
from pytest_qlora.core.errors import BadInput
from pytest_qlora.core.evidence.cohorts import Answer, CohortScores, Generation, Pair
from pytest_qlora.core.evidence.frontier import Arm, Frontier
from pytest_qlora.core.evidence.memory import MemoryTrace, OutOfMemory, PhasePeak, Shape
from pytest_qlora.core.evidence.package import CleanLoad, Replayed
from pytest_qlora.measure.scorers import contains, exact
from pytest_qlora.stats import paired_binary_interval

WORST = Shape(rows=4, length=2048)
PHASES = ("load", "forward", "backward", "optimizer", "evaluation", "save")


def codes(verdict):
    return [found.code for found in (*verdict.violations, *filter(None, [verdict.doubt]))]


def peak(phase, reserved=GiB, shape=WORST):
    return PhasePeak(phase=phase, shape=shape, allocated_bytes=GiB // 2, reserved_bytes=reserved, outside_bytes=GiB)


def trace(*peaks, **more):
    return MemoryTrace(device="d", target="t", capacity_bytes=24 * GiB, worst_shape=WORST, peaks=list(peaks), **more)


@pytest.mark.parametrize(("over", "expected"), [(0, []), (1, ["reserve.overage"])])
def test_the_reserve_counts_reserved_and_outside_bytes(over, expected):
    verdict = checks.leaves_reserve(trace(*map(peak, PHASES), peak("backward", 21 * GiB + over)), reserve=2 * GiB)
    assert codes(verdict) == expected
    assert verdict.figures["overage_bytes"] == over
    assert "backward at 4 x 2048 tokens" in verdict.headline


@pytest.mark.parametrize(
    "peaks",
    [[], [peak("load")], [peak(p) for p in PHASES[:-1]], [peak(p, shape=Shape(rows=4, length=2047)) for p in PHASES]],
)
def test_a_window_that_is_not_whole_is_refused(peaks):
    assert codes(checks.leaves_reserve(trace(*peaks), reserve=0)) == ["reserve.window"]


def test_running_out_of_memory_is_an_overage_even_with_no_reserve():
    died = OutOfMemory(during=peak("forward", 20 * GiB), requested_bytes=GiB)
    assert codes(checks.leaves_reserve(trace(peak("load"), out_of_memory=died), reserve=0)) == ["reserve.overage"]


def cohort(*groups, seen=0):
    """Each group is (rows, base score, adapter score)."""
    scores = [(before, after) for rows, before, after in groups for _ in range(rows)]
    pairs = [
        Pair(
            line=line,
            prompt="\x1b[2Jprompt",
            base=Answer(score=before, text="b"),
            adapter=Answer(score=after, text="a", truncated=True),
            seen_in_training=line < seen,
        )
        for line, (before, after) in enumerate(scores)
    ]
    return CohortScores(name="c", scorer="exact", pairs=pairs, max_new_tokens=8, batch_size=8, leakage_checked=True)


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
        assert (verdict.status, codes(verdict)) == (status, [code])


def test_rows_seen_in_training_prove_nothing():
    assert checks.improves(cohort((100, 0, 1), seen=10), by_at_least=0.1).figures["rows"] == 90
    assert codes(checks.improves(cohort((100, 0, 1), seen=10), by_at_least=0.1)) == []
    assert codes(checks.improves(cohort((100, 0, 1), seen=11), by_at_least=0.1)) == ["gain.not_held_out"]


@pytest.mark.parametrize("limit", [math.nan, -0.1])
def test_a_senseless_limit_is_refused(limit):
    with pytest.raises(BadInput):
        checks.does_not_regress(cohort((100, 1, 1)), by_more_than=limit)


def frontier(chosen, arms, validation=("task",)):
    """Each arm is (rank, GB, the rows of 1,000 that each seed passes)."""
    return Frontier(
        chosen_rank=chosen,
        steps=16,
        seeds=list(range(len(arms[0]) - 2)),
        arms=[
            Arm(rank=rank, peak_bytes=round(gb * 1e9), scores={"task": [[1] * n + [0] * (1000 - n) for n in seeds]})
            for rank, gb, *seeds in arms
        ],
        validation_cohorts=list(validation),
    )


ARMS = [(8, 10.8, 781), (16, 15.6, 847), (64, 19.9, 850)]


@pytest.mark.parametrize(("rank", "expected"), [(8, []), (16, []), (64, ["rank.unjustified"])])
def test_with_one_point_of_noise_r16_ships_and_r64_is_refused(rank, expected):
    verdict = checks.justifies_rank(frontier(rank, ARMS), on="task", noise=0.01)
    assert codes(verdict) == expected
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
    assert codes(checks.justifies_rank(frontier(64, arms), on="task", noise=0.01)) == ["rank.unjustified"]


def test_rank_is_not_chosen_on_the_rows_that_gate_promotion():
    verdict = checks.justifies_rank(frontier(16, ARMS, validation=()), on="task", noise=0.01)
    assert codes(verdict) == ["rank.no_validation_rows"]


def reload_of(token=1, **changes):
    judged, reloaded = (Generation(text=str(t), tokens=[t], truncated=False) for t in (1, token))
    noise = {key: changes.pop(key) for key in ("logit_gap", "logit_noise") if key in changes}
    replayed = [Replayed(cohort="c", line=1, judged=judged, reloaded=reloaded, **noise)]
    whole = {"expected_files": {"a": "1"}, "found_files": {"a": "1"}, "expected_base": "b", "found_base": "b"}
    return CleanLoad(**whole | {"replayed": replayed} | changes)


@pytest.mark.parametrize(
    ("evidence", "expected"),
    [
        (reload_of(), []),
        (reload_of(found_files={"a": "1", "extra": "2"}), ["load.file_hash"]),
        (reload_of(key_problems=["1 tensor in the file but not used"]), ["load.tensors"]),
        (reload_of(2), ["load.outputs"]),
        (reload_of(2, logit_gap=0.2, logit_noise=0.1), []),
        (reload_of(2, logit_gap=0.21, logit_noise=0.1), ["load.outputs"]),
        (reload_of(2, logit_gap=math.nan, logit_noise=math.nan), ["load.outputs"]),
        (reload_of(replayed=[]), ["evidence.empty"]),
    ],
)
def test_a_clean_load(evidence, expected):
    assert codes(checks.loads_cleanly(evidence)) == expected


@pytest.mark.parametrize(
    ("reference", "completion", "equal", "contained"),
    [
        ("4", " 4\n", True, True),
        ("4", "42", False, False),
        ("Paris", "paris.", False, True),
        ("東京", "東京です", False, True),
    ],
)
def test_the_text_scorers(reference, completion, equal, contained):
    assert (exact({"reference": reference}, completion), contains({"reference": reference}, completion)) == (
        equal,
        contained,
    )
