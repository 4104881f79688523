"""The decision. Each test makes one change to a run that would otherwise be promoted."""

import pytest

from pytest_qlora.gate.decision import Judgement, Planned, Result, Run, decide


def result(name, status="held", check=None, *, case=None, control=None, judged=None, cohort=None):
    fields = {"limits": {}, "evidence": "e", "summary": "s", "cohort": cohort or name, "status": judged or status}
    judgements = [Judgement(check=check, **fields)] if check else []
    place = {"id": f"f::{name}", "contract": "c", "case": case or name, "control": control}
    return Result(**place, status=status, judgements=judgements)


def control(case, status="caught", name="Fault", **more):
    return result(f"{case}-{name}", status, case=case, control=name, **more)


GAIN, LOSS = (
    [result("task", check="improves"), control("task")],
    [result("chat", check="does_not_regress"), control("chat")],
)
BOTH = GAIN + LOSS


def decided(results, unreached=(), version=None, **changes):
    planned = [Planned(**{key: getattr(each, key) for key in Planned.model_fields}) for each in (*results, *unreached)]
    fields = {"required": ["c"], "waived": {}, "cohorts": ["task"], "planned": planned, "results": results}
    decision, reasons = decide(Run(**fields | changes), version)
    assert bool(reasons) == (decision != "PROMOTE")
    return decision


@pytest.mark.parametrize(
    ("more", "expected"),
    [
        ([], "PROMOTE"),
        ([result("x", "violated"), result("y", "error")], "REJECT"),
        *(([result("x", status), control("x")], "HOLD") for status in ("inconclusive", "skipped", "error", "caught")),
        ([result("x")], "HOLD"),
        ([result("x", "not_applicable")], "PROMOTE"),
        *(([control("task", status, "Other")], "HOLD") for status in ("escaped", "violated", "held", "error")),
        ([control("task", "not_applicable", "Other")], "PROMOTE"),
        ([result("x"), control("x", "not_applicable")], "HOLD"),
    ],
)
def test_the_decision_after_adding_one_result(more, expected):
    assert decided(BOTH + more) == expected


def test_a_receipt_keeps_the_rule_of_its_version():
    idle = [*BOTH, result("x"), control("x", "not_applicable")]
    assert [decided(idle, version=version) for version in ("0.4.0", "0.5.0", "0.40.0")] == ["PROMOTE", "HOLD", "HOLD"]


def test_anything_not_run_or_not_judged_prevents_promotion():
    assert decided(BOTH, [control("task", name="Other")]) == decided(BOTH, required=["c", "d"]) == "HOLD"
    assert decided(BOTH, problems=["a file changed"]) == decided(BOTH, cohorts=["task", "other"]) == "HOLD"
    assert decided(GAIN) == decided(LOSS, cohorts=[]) == decided(LOSS, cohorts=[], single_purpose=True) == "HOLD"
    assert decided(GAIN, single_purpose=True) == "PROMOTE"


def test_a_cohort_is_not_counted_as_judged_by_a_control():
    idle = control("task", "not_applicable", "Other", check="improves", cohort="x")
    assert decided([*BOTH, idle], cohorts=["x"]) == "HOLD"


def test_only_a_held_judgement_of_the_candidate_counts():
    assert decided([*GAIN, control("task", name="Other", check="does_not_regress", judged="held")]) == "HOLD"
    for status, judged in (("held", "violated"), ("not_applicable", "held"), ("not_applicable", "not_applicable")):
        other = [result("x", status, "does_not_regress", judged=judged), control("x")]
        assert decided(GAIN + other) == "HOLD"
        assert decided(BOTH + other, cohorts=["x"]) == ("PROMOTE" if judged == "not_applicable" else "HOLD")
