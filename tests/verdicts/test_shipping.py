"""The verdicts on a merged model, a reloaded package and a running server."""

import math

import pytest

from pytest_qlora import checks
from pytest_qlora.core.evidence.cohorts import Answer, Generation, Round
from pytest_qlora.core.evidence.merge import Differences, Fit, Merged, MergedScores
from pytest_qlora.core.evidence.package import CleanLoad, Replayed
from pytest_qlora.core.evidence.serving import Exchange, Served, ServedReply
from pytest_qlora.stats import paired_binary_interval
from tests.test_checks import cohort
from tests.verdicts.saying import STEP, said

SAME = {"settings": {}, "unjudged_settings": {}, "stale_quantization": False}
SAME |= {name: [] for name in Differences.model_fields.keys() - SAME.keys()}


def merge(changes=None, scores=((64, 1, 1),), within=0.1, seen=0, **scored):
    """A faithful merge, with each change made in the part that has such a field. Scores are (rows, judged, merged)."""

    def made(kind, fields):
        return kind(**fields | {key: value for key, value in (changes or {}).items() if key in kind.model_fields})

    rows = cohort(*scores, seen=seen)
    cohorts = {"c": MergedScores(**dict(rows) | scored, judged=[pair.base.score for pair in rows.pairs])}
    fit = made(Fit, {"effect_nats": 2, "drift_nats": 0, "kept": 1, "aside_nats": 0, "from_doubled_nats": 2})
    fields = {"path": "m", "into": None, "quantized": False, "holds_adapter_files": False, "missing_stop_tokens": []}
    fields |= {"retokenized_rows": 0, "positions": 9, "finite": True, "on_original_base": False, "noise_nats": 1 / 8}
    fields |= {"quantization_nats": 0.5, "ways": {}, "cohorts": cohorts, "differences": made(Differences, SAME)}
    return checks.merges_faithfully(made(Merged, fields | {"fit": fit}), drift_at_most=0.25, scores_within=within)


@pytest.mark.parametrize(
    ("changes", "expected"),
    [
        ({}, ""),
        ({"finite": False}, "not_finite"),
        ({"positions": 0}, "?no_effect"),
        ({"effect_nats": 0.25}, "?no_effect"),
        ({"effect_nats": 0.25 + STEP}, ""),
        ({"cohorts": {}}, "?empty"),
        ({"cohorts": {}, "positions": 0}, "?no_effect"),
        ({"drift_nats": 0.75}, ""),
        ({"drift_nats": 0.75 + STEP}, "drift"),
        ({"drift_nats": 1.75, "quantized": True}, ""),
        ({"drift_nats": 1.75 + STEP, "quantized": True}, "drift"),
        *(({"kept": kept}, "") for kept in (0.625, 1.375)),
        *(({"kept": kept, "quantized": True}, "scale") for kept in (0.4, 0.625 - STEP, 1.375 + STEP)),
        ({"kept": 0.39}, "lost"),
        ({"kept": 0.39, "noise_nats": 0.9}, "lost"),
        ({"kept": 0.4, "noise_nats": 0.9}, ""),
        ({"drift_nats": 2, "from_doubled_nats": 0.99}, "applied_twice"),
        ({"drift_nats": 2, "from_doubled_nats": 1}, "drift"),
        ({"kept": 1.5, "aside_nats": 9}, "scale"),
        ({"kept": 1.5, "drift_nats": 1, "aside_nats": 0.99}, "scale"),
        ({"kept": 1.5, "drift_nats": 1, "aside_nats": 1}, "drift"),
        ({"kept": 0.5, "drift_nats": 1, "aside_nats": 1}, "drift"),
        ({"holds_adapter_files": True}, "applied_twice"),
        ({"retokenized_rows": 1, "missing_stop_tokens": [2], "kept": 0}, "tokenizer stop_tokens lost"),
        ({"on_original_base": True}, "~other_precision"),
        ({"stale_quantization": True, "finite": False}, "config"),
        ({"settings": {"rope": (1, 2)}}, "config"),
        *(({name: ["w"]}, "tensors") for name in ("unmerged", "missing_parameters", "resized", "missing_extras")),
        ({"unmerged": ["w"], "missing_parameters": ["w"]}, "tensors"),
        ({"other_weights": ["a.safetensors"]}, "stale_weights"),
        ({"other_weights": ["a.bin"], "moved_keys": ["k"]}, "~stale_weights ~config"),
        ({"missing_files": ["f"], "unjudged_settings": {"k": 1}}, "~side_files ~generation"),
        ({"dropped_settings": ["k"]}, "~generation"),
    ],
    ids=str,
)
def test_a_merge(changes, expected):
    assert said(merge(changes)) == expected


def test_the_whole_interval_of_what_ships_decides():
    low, high = paired_binary_interval(1, 13, 30)
    scores = [(1, 0, 1), (13, 1, 0), (16, 1, 1)]
    found = [said(merge(scores=scores, within=-at)) for at in (low, low + STEP, high, high + STEP)]
    assert found == ["", "?inconclusive", "?inconclusive", "scores"]
    assert [merge(scores=scores, within=0.4, round=Round(number=n, of=2)).undecided for n in (1, 2)] == [["c"], []]


def test_scores_of_what_ships_are_held_out_and_finite():
    assert said(merge(scores=[(64, 1, 0), (64, 1, 1)], seen=64)) == ""
    assert said(merge(seen=64)) == said(merge(scores=[(64, 1, 1), (1, math.nan, 1)])) == "?empty"
    assert said(merge(scores=[(64, 1, 1), (1, 1, math.nan)])) == "not_finite"


@pytest.mark.parametrize(
    ("gap", "noise", "expected"), [(1, 0.5, "~within_noise"), (1 + STEP, 0.5, "outputs"), (0, 0, "outputs")]
)
def test_a_reloaded_answer_may_part_only_at_a_tie(gap, noise, expected):
    answers = {"judged": Generation(tokens=[1]), "reloaded": Generation(tokens=[2])}
    row = Replayed(cohort="c", line=1, logit_gap=gap, logit_noise=noise, **answers)
    same = {"expected_files": {"a": "1"}, "found_files": {"a": "1"}, "expected_base": "b", "found_base": "b"}
    assert said(checks.loads_cleanly(CleanLoad(**same, replayed=[row]))) == expected
    other = CleanLoad(**same | {"found_base": "c"}, replayed=[row])
    assert said(checks.loads_cleanly(other)) == f"base_fingerprint {expected}"


def exchange(text="tuned", *, base="plain", judged="tuned", score=None, had_room=True, **reply):
    sides = {"base": Answer(text=base, score=0), "judged": Answer(text=judged, score=1)}
    reply = ServedReply(**{"text": text, "counted_by_server": True} | reply)
    return Exchange(cohort="c", line=1, had_room=had_room, reply=reply, score=score, **sides)


def served(*groups, seconds=2):
    """Each group is (rows, exchange)."""
    exchanges = [one for rows, one in groups for _ in range(rows)]
    ranges = {"c": (0, 1)} if any(one.score is not None for one in exchanges) else {}
    return Served(url="u", model="m", concurrency=1, seconds=seconds, exchanges=exchanges, score_ranges=ranges)


ALIKE = {"base": "Yes it is", "judged": "Yes indeed"}


@pytest.mark.parametrize(
    ("groups", "expected"),
    [
        ([(6, exchange())], ""),
        ([(5, exchange())], "?inconclusive"),
        ([(1, exchange(truncated=True)), (6, exchange(had_room=False))], ""),
        ([(6, exchange("plain"))], "like_the_base"),
        ([(5, exchange("plain"))], "?inconclusive"),
        ([(6, exchange("other"))], "differs"),
        ([(6, exchange()), (6, exchange("other"))], ""),
        ([(6, exchange()), (6, exchange("plain"))], "?inconclusive"),
        ([(6, exchange()), (60, exchange("same", base="same", judged="same"))], ""),
        ([(6, exchange()), (60, exchange("Yes it is", **ALIKE))], ""),
        ([(60, exchange("Yes it is", score=1, **ALIKE))], "like_the_base"),
        ([(60, exchange("Yes, indeed", score=1, **ALIKE))], "differs"),
        ([(60, exchange("Yes in deed", score=1, **ALIKE))], ""),
        ([(6, exchange("abcdefgh", base="abcdefgh", judged="abcdefgX"))], "like_the_base"),
        ([(6, exchange("abcdefghi", base="abcdefghi", judged="abcdefghX"))], "?inconclusive"),
        ([(6, exchange("other", base=""))], "differs"),
        ([(6, exchange("tunedX"))], "does_not_stop"),
        ([(6, exchange("tuned and on", had_room=False))], ""),
        ([(17, exchange(truncated=True)), (83, exchange())], "does_not_stop"),
        ([(16, exchange(truncated=True)), (84, exchange())], ""),
        ([(6, exchange(reasoning="hm"))], "other_mode"),
        ([(6, exchange(unparsed=True, retried=["503"]))], "~retried ~unparsed"),
        ([(6, exchange()), (60, exchange("plain", answered=False))], "?unanswered"),
        ([(1, exchange(answered=False))], "?unanswered"),
        ([(60, exchange(score=0))], "scores"),
        ([(60, exchange(score=1)), (9, exchange())], ""),
    ],
)
def test_a_server(groups, expected):
    assert said(checks.serves_the_tune(served(*groups), scores_within=0.1)) == expected


def timed(first=1, seconds=2, tokens=3, **more):
    return exchange(first_token_seconds=first, seconds=seconds, tokens=tokens, **more)


@pytest.mark.parametrize(
    ("groups", "expected"),
    [
        ([(2, timed())], ""),
        ([(2, timed(first=1 + STEP))], "first_token"),
        ([(2, timed(seconds=2 + STEP))], "token_time"),
        ([(3, timed(tokens=2))], "token_time"),
        ([(5, timed(tokens=1))], "throughput"),
        ([(96, timed()), (5, timed(9, 99))], ""),
        ([(95, timed()), (6, timed(9, 99))], "first_token token_time"),
        ([(1, timed()), (1, timed(answered=False))], "?unanswered"),
        ([(1, timed(answered=False))], "?unanswered"),
        ([], "?empty"),
        ([(1, timed()), (1, timed(counted_by_server=False))], "~no_usage"),
    ],
)
def test_a_servers_speed(groups, expected):
    limits = {"first_token_seconds": 1, "seconds_per_token": 0.5, "tokens_per_second": 3}
    assert said(checks.serves_in_time(served(*groups), **limits)) == expected
