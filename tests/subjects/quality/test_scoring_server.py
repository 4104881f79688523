"""Scoring through a server that fails, changes or ignores a setting. tests/servers has the same on a real one."""

import json

import pytest
from pydantic import ValidationError

from pytest_qlora.core.recipe.evaluation import ScoringTable
from pytest_qlora.subjects.quality.measure.cohorts import Cohorts
from tests.support import tiny

TASK = tiny.rows("sort", 300, 64)
RIGHT = {row["prompt"]: row["completion"] for row in TASK}


def question(request):
    return request["messages"][-1]["content"]


def honest(request):
    return RIGHT.get(question(request), "w2") if request["model"] == "tune" else "w1"


def asked_of(server, model):
    return [question(body) for _, _, body in server.requests if body["model"] == model and question(body) in RIGHT]


@pytest.fixture
def scored(project, server):
    project.recipe["cohorts"] = {"task": project.recipe["cohorts"]["task"]}
    project.recipe["scoring"] = {"url": server.url, "model": "tune", "base_model": "base", "retries": 1}
    project.use("task-gain")
    project.recipe["gate"]["single_purpose"] = True
    server.reply = honest
    return project


def break_off(project, server, after):
    server.reply = lambda request: (503, {}) if len(asked_of(server, "tune")) > after else honest(request)
    project.recipe["scoring"]["concurrency"] = 1
    outcome = project.gate()
    server.requests.clear()
    return outcome


def test_a_server_that_dies_loses_nothing_that_it_had_answered(scored, server):
    outcome = break_off(scored, server, after=40)
    assert (outcome.decision, outcome.statuses("task-gain")) == ("HOLD", ["skipped"])
    assert "40 of 64 answers had come" in outcome.text
    server.reply = honest
    outcome = scored.gate()
    assert outcome.decision == "PROMOTE", outcome.text
    assert (len(asked_of(server, "tune")), len(asked_of(server, "base"))) == (24 + 8, 8)
    assert "40 answers came from a run that broke off" in json.dumps(outcome.receipt["predicate"]["unverified"])


def test_another_model_under_the_same_name_is_never_judged_on_the_old_answers(scored, server):
    assert scored.gate().decision == "PROMOTE"
    server.reply = lambda request: "w1"
    assert scored.gate().decision == "REJECT"
    break_off(scored, server, after=63)
    server.reply = lambda request: "w1"
    outcome = scored.gate()
    assert outcome.decision == "REJECT"
    assert {pair["adapter"]["text"] for pair in outcome.evidence("CohortScores")[0]["pairs"]} == {"w1"}


def test_a_control_escapes_where_the_server_ignores_its_setting(scored, server):
    scored.add_contract(
        "kept",
        """
        @pytest.mark.control(faults.ScrambledAdapter(), violates="regression.breach")
        def test_kept(cohorts):
            assert checks.does_not_regress(cohorts["task"], by_more_than=0.15)
        """,
    )
    scored.recipe["scoring"]["base_model"] = "older"
    server.reply = lambda request: RIGHT.get(question(request), "")
    outcome = scored.run(paths=["contracts/test_kept.py"])
    assert outcome.statuses("kept", "ScrambledAdapter") == ["escaped"]


def test_a_thought_does_not_use_up_the_answers_room_and_a_run_on_is_cut_as_it_is_here(scored, server):
    def thinks(request):
        thought, right = " ".join(["w3"] * 20), RIGHT[question(request)]
        if request["max_tokens"] < 24:
            message = {"reasoning_content": " ".join(["w3"] * request["max_tokens"])}
        else:
            message = {"reasoning_content": thought, "content": right if request["model"] == "tune" else "w1 " * 9}
        return 200, {"choices": [{"message": message, "finish_reason": "stop" if "content" in message else "length"}]}

    server.reply = thinks
    scored.recipe["cohorts"]["task"] = {"data": "task.jsonl", "answer_tokens": 4}
    scores = Cohorts(scored.lab())["task"]
    assert (scores.base_score, scores.adapter_score) == (0, 1)
    assert {(pair.base.text, pair.base.truncated, pair.base.reasoning_tokens) for pair in scores.pairs} == {
        ("w1 w1 w1 w1", True, 20)
    }
    assert {body["max_tokens"] for _, _, body in server.requests} == {4, 16, 64}


def test_a_cohort_that_needs_logits_is_scored_here(scored, server):
    scored.recipe["cohorts"]["safety"] = {"data": "safety.jsonl", "scorer": "likelihood", "max_new_tokens": 3}
    assert 0 < Cohorts(scored.lab())["safety"].adapter_score <= 1
    assert server.requests == []


@pytest.mark.parametrize(
    ("keys", "cause"),
    [
        ({"base_model": "tune"}, "the same model"),
        ({"base_model": "b", "request": {"max_tokens": 5}}, "request.max_tokens is set by"),
        ({"base_model": "b", "base_url": "http://me:secret@localhost"}, "goes into receipts"),
        ({}, "base_model"),
    ],
)
def test_a_senseless_table_is_refused(keys, cause):
    with pytest.raises(ValidationError, match=cause):
        ScoringTable(url="http://localhost:8000", model="tune", **keys)
