"""Verdicts of the clean-load check, from evidence built in the test."""

import math

import pytest

from pytest_qlora import checks
from pytest_qlora.engine.evidence import Generation
from pytest_qlora.subjects.package.evidence import CleanLoad, Replayed
from tests.support.verdicts import STEP, codes_or_doubt, said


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
def test_each_clean_load_gives_its_verdict(evidence, expected):
    assert codes_or_doubt(checks.loads_cleanly(evidence)) == expected


@pytest.mark.parametrize(
    ("gap", "noise", "expected"), [(1, 0.5, "~within_noise"), (1 + STEP, 0.5, "outputs"), (0, 0, "outputs")]
)
def test_a_reloaded_answer_may_change_only_at_a_tie(gap, noise, expected):
    answers = {"judged": Generation(tokens=[1]), "reloaded": Generation(tokens=[2])}
    row = Replayed(cohort="c", line=1, logit_gap=gap, logit_noise=noise, **answers)
    same = {"expected_files": {"a": "1"}, "found_files": {"a": "1"}, "expected_base": "b", "found_base": "b"}
    assert said(checks.loads_cleanly(CleanLoad(**same, replayed=[row]))) == expected
    other = CleanLoad(**same | {"found_base": "c"}, replayed=[row])
    assert said(checks.loads_cleanly(other)) == f"base_fingerprint {expected}"
