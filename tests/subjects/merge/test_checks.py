"""Verdicts of the check on a merged model, from evidence built in the test."""

import math

import pytest

from pytest_qlora import checks
from pytest_qlora.stats import paired_binary_interval
from pytest_qlora.subjects.merge.evidence import Differences, Fit, Merged, MergedScores
from pytest_qlora.subjects.quality.evidence import Round
from tests.support.evidence import cohort
from tests.support.verdicts import STEP, said

SAME = {"settings": {}, "unjudged_settings": {}, "stale_quantization": False}
SAME |= {name: [] for name in Differences.model_fields.keys() - SAME.keys()}


def merge(changes=None, scores=((64, 1, 1),), within=0.1, seen=0, **scored):
    """Build the evidence of a faithful merge.

    Each keyword changes the nested model that has a field of that name. Scores are (rows, judged, merged).
    """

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
def test_each_merge_gives_its_verdict(changes, expected):
    assert said(merge(changes)) == expected


def test_the_whole_interval_of_the_merged_scores_decides():
    low, high = paired_binary_interval(1, 13, 30)
    scores = [(1, 0, 1), (13, 1, 0), (16, 1, 1)]
    found = [said(merge(scores=scores, within=-at)) for at in (low, low + STEP, high, high + STEP)]
    assert found == ["", "?inconclusive", "?inconclusive", "scores"]
    assert [merge(scores=scores, within=0.4, round=Round(number=n, of=2)).undecided for n in (1, 2)] == [["c"], []]


def test_merged_scores_must_be_held_out_and_finite():
    assert said(merge(scores=[(64, 1, 0), (64, 1, 1)], seen=64)) == ""
    assert said(merge(seen=64)) == said(merge(scores=[(64, 1, 1), (1, math.nan, 1)])) == "?empty"
    assert said(merge(scores=[(64, 1, 1), (1, 1, math.nan)])) == "not_finite"
