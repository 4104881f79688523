"""Servers on loopback that each get something wrong, measured against the real candidate and its base."""

import contextlib
import itertools
import json

import pytest

from pytest_qlora import checks
from pytest_qlora.core.recipe.sources import Connection
from pytest_qlora.subjects.export.judging import judge_export
from pytest_qlora.subjects.quality.descriptions import HABITS
from pytest_qlora.subjects.quality.measure.cohorts import Cohorts
from pytest_qlora.subjects.quality.measure.server import ServedModel
from pytest_qlora.subjects.serving.measure import StreamHandler, listening, served

pytestmark = pytest.mark.thorough


@pytest.fixture
def server(project):
    """`server(reply)` starts a server and returns its URL.

    `reply` takes a row's real answers. It returns the text and the finish reason to send, or None.
    """
    project.recipe["cohorts"] = {name: project.recipe["cohorts"][name] for name in ("task", "language")}
    cohorts = Cohorts(project.lab())
    pairs = {pair.prompt: pair for name in project.recipe["cohorts"] for pair in cohorts[name].pairs}

    def start(reply):
        class Server(StreamHandler):
            def do_POST(self):
                body = self.body()
                if not (said := reply(pairs[body["messages"][-1]["content"]])):
                    self.send_response(503)
                    self.send_header("Retry-After", "0")
                    self.end_headers()
                elif body.get("stream"):
                    self.start_stream()
                    for piece in said[0]:
                        self.send_piece(piece)
                    self.send_piece("", said[1])
                else:
                    choice = {"message": {"content": said[0]}, "finish_reason": said[1]}
                    usage = {"prompt_tokens": 99, "completion_tokens": 1}  # The judged prompts have six tokens.
                    self.send_response(200)
                    self.end_headers()
                    self.wfile.write(json.dumps({"choices": [choice], "usage": usage}).encode())

        return stack.enter_context(listening(Server))

    with contextlib.ExitStack() as stack:
        yield start


def faithful(pair):
    return pair.adapter.text, "stop"


def runs_on(pair):
    return f"{pair.adapter.text} w1 w2", "length"


def codes(verdict):
    return {found.code for found in (*verdict.violations, verdict.doubt) if found}


@pytest.fixture
def ask(project, server):
    def measure(reply, **table):
        project.recipe["serving"] = {"url": server(reply), "model": "tune"} | table
        return served(project.lab())

    return measure


@pytest.mark.parametrize(
    ("reply", "table", "expected"),
    [
        (lambda pair: ("copy", "stop"), {}, {"serving.differs", "serving.scores"}),
        (runs_on, {}, {"serving.does_not_stop", "serving.scores"}),
        (lambda pair: pair.line != 7 and faithful(pair), {"rows": 64, "retries": 0}, {"serving.unanswered"}),
        (faithful, {"rows": 3}, {"serving.inconclusive"}),
    ],
    ids=["another model", "no stop token", "a row fails", "too few rows"],
)
def test_a_server_that_does_not_give_the_judged_answers(ask, reply, table, expected):
    assert codes(checks.serves_the_tune(ask(reply, **table), scores_within=0.15)) == expected


def test_a_retried_request_and_impossible_speed_limits_are_reported(ask):
    requests = itertools.count()
    answers = ask(lambda pair: next(requests) != 5 and faithful(pair))
    assert checks.serves_the_tune(answers, scores_within=0.15)
    verdict = checks.serves_in_time(answers, first_token_seconds=0, seconds_per_token=0, tokens_per_second=1e12)
    assert codes(verdict) == {"serving.first_token", "serving.token_time", "serving.throughput"}
    assert {found.code for found in verdict.warnings} == {"serving.retried", "serving.no_usage"}


@pytest.mark.parametrize(
    ("reply", "within", "expected"),
    [
        (lambda pair: (pair.base.text, "stop"), 0.15, {"export.lost", "export.scores"}),
        (runs_on, 0.15, {"export.does_not_stop", "export.lost", "export.scores"}),
        (
            lambda pair: (faithful if "sort" in pair.prompt else runs_on)(pair),
            0.15,
            {"export.habit", "export.inconclusive"},
        ),
        (faithful, 0.01, {"export.inconclusive"}),
    ],
    ids=["the base", "never stops", "stops only on the task", "too few rows"],
)
def test_an_export_whose_server_differs_from_the_candidate(project, server, tmp_path, reply, within, expected):
    lab = project.lab()
    model = ServedModel(lab, server(reply), "export", Connection(), project.candidate(), tmp_path / "replies")
    verdict = judge_export(lab, "task", model, [], within, {name: habit.usual_limit for name, habit in HABITS.items()})
    assert codes(verdict) == expected, str(verdict)
    assert "export.tokenizer" in {found.code for found in verdict.warnings}
