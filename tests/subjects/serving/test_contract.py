"""The serving contract, against servers that the tests start on loopback."""

import collections
import contextlib
import importlib.util
import json
import os
import socket
import subprocess
import sys
import time
import unittest.mock

import httpx2
import pytest
from pydantic import ValidationError

from pytest_qlora import checks, faults
from pytest_qlora.core.errors import BadInput, MeasurementFailed
from pytest_qlora.core.recipe.shipping import ServingTable
from pytest_qlora.engine import client as chat_client
from pytest_qlora.engine.client import Question
from pytest_qlora.engine.evidence import ServedReply
from pytest_qlora.subjects.merge.measure import merged_model
from pytest_qlora.subjects.quality.evidence import Answer
from pytest_qlora.subjects.serving.evidence import Exchange, Served
from pytest_qlora.subjects.serving.measure import StreamHandler, ask_timed, listening, servable
from tests.support import adapters
from tests.support.adapters import save, tuned

KEY = "sk-made-up-for-this-test"
pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")


def codes(verdict):
    return [violation.code.removeprefix("serving.") for violation in verdict.violations]


# What vLLM and llama.cpp, in that order, report for each kind of adapter on a tied base. PEFT accepts them all.
REFUSALS = {
    "plain": ([], []),
    "dora": (["dora"], ["dora"]),
    "rslora": ([], ["scale"]),
    "patterns": ([], ["scale"]),
    "saved": (["saved_modules"], ["saved_modules"]),
    "tokens": (["saved_modules"], ["saved_modules"]),
    "head": (["lm_head"], ["lm_head"]),
    "embedding": (["lm_head"], []),
    "pissa": (["residual_base"], ["residual_base"]),
}


@pytest.mark.slow
@pytest.mark.parametrize("kind", REFUSALS)
def test_each_server_refuses_what_its_source_refuses(lab_for, random_base, tmp_path, kind):
    import torch
    from transformers import AutoModelForCausalLM

    base = random_base("qwen3")
    model = tuned(base, **adapters.settings_of("qwen3")[kind])
    adapter = save(model, tmp_path / "adapter")
    for server, refused in zip(("vllm", "llama.cpp", "peft"), (*REFUSALS[kind], []), strict=True):
        lab = lab_for(base, adapter, serving={"server": server})
        assert codes(checks.server_accepts(servable(lab))) == refused
        assert "scale" in codes(checks.server_accepts(servable(lab, faults.MisstatedRank())))
    ids = torch.tensor([[3, 6, 12, 4]])
    loads = torch.allclose(AutoModelForCausalLM.from_pretrained(adapter)(ids).logits, model(ids).logits, atol=1e-5)
    assert bool(checks.server_accepts(servable(lab_for(base, adapter, serving={"server": "transformers"})))) is loads


@pytest.mark.slow
@pytest.mark.parametrize(
    ("rank", "limit", "refused"), [(16, {}, []), (17, {}, ["rank"]), (64, {"max_lora_rank": 64}, [])]
)
def test_vllms_rank_limit(lab_for, tiny_base, tmp_path, rank, limit, refused):
    adapter = save(tuned(tiny_base, rank_pattern={"q_proj": rank}), tmp_path / "adapter")
    assert (
        codes(checks.server_accepts(servable(lab_for(tiny_base, adapter, serving={"server": "vllm"} | limit))))
        == refused
    )


@pytest.mark.parametrize(
    ("architecture", "settings", "refused"),
    [
        ("gpt2", {"r": 17, "use_dora": True}, ["architecture", "dora", "rank"]),
        ("llama", {"init_lora_weights": "pissa", "bias": "all"}, ["residual_base", "unsupported"]),
        ("llama", {"grow": 4, "modules_to_save": ["embed_tokens", "lm_head"]}, ["saved_modules", "vocabulary"]),
        ("llama", {"target_modules": ["q_proj", "lm_head"]}, ["lm_head"]),
    ],
)
def test_each_reason_for_which_vllm_refuses_is_named(lab_for, random_base, tmp_path, architecture, settings, refused):
    base = random_base(architecture)
    adapter = save(tuned(base, architecture, **settings), tmp_path / "adapter")
    assert codes(checks.server_accepts(servable(lab_for(base, adapter, serving={"server": "vllm"})))) == refused


def test_transformers_never_activates_an_alora(random_base, tmp_path):
    import torch
    from transformers import AutoModelForCausalLM

    base, ids = random_base("llama"), torch.tensor([[3, 6, 12, 4]])
    model = tuned(base, alora_invocation_tokens=[12])
    plain, loaded = (AutoModelForCausalLM.from_pretrained(at)(ids).logits for at in (base, save(model, tmp_path)))
    assert torch.allclose(loaded, plain)
    assert not torch.allclose(model(input_ids=ids).logits, plain)


def test_without_a_url_only_the_static_part_applies(project):
    project.use("serving")
    outcome = project.run()
    assert outcome.code == 0, outcome.text
    assert outcome.statuses("serving") == ["held", "not_applicable"]
    assert outcome.statuses("serving", "MisstatedRank") == ["caught"]


def test_a_refused_api_key_blocks_promotion_and_is_written_nowhere(project, monkeypatch):
    class Refuses(StreamHandler):
        def do_POST(self):
            self.body()
            self.send_error(400, explain=f"bad {self.headers['Authorization']}")

        error_message_format = "%(explain)s"

    # Workers do not inherit PYTEST_ variables, so their cache keys stay the same.
    monkeypatch.setenv("PYTEST_SERVING_KEY", KEY)
    project.use("serving")
    with listening(Refuses) as url:
        project.recipe["serving"] = {"url": url, "model": "tune", "api_key_env": "PYTEST_SERVING_KEY"}
        outcome = project.gate("--showlocals")
    assert (outcome.statuses("serving"), outcome.decision) == (["held", "error"], "HOLD")
    assert outcome.statuses("serving", "ServedBase") == ["caught"]
    assert "bad Bearer [key]" in outcome.text
    assert KEY not in outcome.text + json.dumps(outcome.receipt)


@contextlib.contextmanager
def transformers_serve(log):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    command = [
        sys.executable,
        "-m",
        "transformers.cli.transformers",
        "serve",
        "--host",
        "127.0.0.1",
        "--port",
        str(port),
    ]
    environment = os.environ | {"HF_HUB_OFFLINE": "1", "USE_HUB_KERNELS": "NO"}
    with (
        log.open("w") as out,
        subprocess.Popen([*command, "--device", "cpu"], stdout=out, stderr=out, env=environment) as server,
    ):
        try:
            deadline = time.monotonic() + 180
            while True:
                assert server.poll() is None and time.monotonic() < deadline, log.read_text()  # noqa: PT018
                with contextlib.suppress(httpx2.TransportError):
                    httpx2.get(f"http://127.0.0.1:{port}/health", trust_env=False)
                    break
                time.sleep(0.2)
            yield f"http://127.0.0.1:{port}/v1"
        finally:
            server.kill()


@pytest.mark.slow
def test_a_real_server_passes_with_the_tune_and_is_rejected_with_the_base(project, tiny_base, tmp_path):
    if not all(map(importlib.util.find_spec, ("fastapi", "uvicorn"))):
        pytest.skip("`transformers serve` needs fastapi and uvicorn")
    project.use("serving")
    merged = merged_model(project.lab()).path
    with transformers_serve(tmp_path / "server.log") as url:
        project.recipe["serving"] = {"url": url, "model": str(merged), "merged": True}
        outcome = project.run()
        assert outcome.code == 0, outcome.text
        assert outcome.statuses("serving") == ["not_applicable", "held"]
        assert outcome.statuses("serving", "ServedBase") == ["caught"]
        project.recipe["serving"]["model"] = str(tiny_base)
        outcome = project.run()
    assert outcome.decision == "REJECT"
    assert "serving.like_the_base" in outcome.reasons


def ask(behave, questions=1, **table):
    """`behave(handler, attempt, number)` returns True if it sent a failure. Otherwise the answer is streamed."""
    attempts = collections.Counter()

    class Flaky(StreamHandler):
        def do_POST(self):
            number = self.body()["number"]
            attempts[number] += 1
            if not behave(self, attempts[number], number):
                self.start_stream()
                self.send_piece("lo")
                self.send_piece("w", "stop")

    with listening(Flaky) as url:
        asked = [Question(route="chat/completions", body={"number": n, "stream": True}) for n in range(questions)]
        with unittest.mock.patch.dict(os.environ, PYTEST_SERVING_KEY=KEY):
            return ask_timed(url, ServingTable(api_key_env="PYTEST_SERVING_KEY", **table), asked)[0]


def pings_and_never_answers(handler):
    handler.start_stream()
    with contextlib.suppress(OSError):
        for _ in range(600):
            handler.wfile.write(b": still here\n\n")
            time.sleep(0.1)


FAILURES = {
    "HTTP 429": lambda handler: handler.send_error(429),
    "HTTP 503": lambda handler: handler.send_error(503),
    "timed out": lambda handler: time.sleep(1),
    "timed out after": pings_and_never_answers,
    "before the answer had finished": lambda handler: (handler.start_stream(), handler.send_piece("hi")),
    "middle of a chunk": lambda handler: (handler.start_stream(), handler.wfile.write(b'data: {"cho\n\n')),
    "reported": lambda handler: (
        handler.start_stream(),
        handler.wfile.write(b'data: {"error": "%s"}\n\n' % KEY.encode()),
    ),
    "the reply was cut": lambda handler: None,
}


@pytest.fixture
def _quick_retries(monkeypatch):
    monkeypatch.setattr(chat_client, "_FIRST_WAIT_SECONDS", 0.001)


@pytest.mark.usefixtures("_quick_retries")
@pytest.mark.parametrize("cause", FAILURES)
def test_a_failed_request_is_retried_and_never_becomes_an_answer(cause):
    def fails(handler, attempt, number):
        return ((number, attempt) == (1, 1) or number == 2) and [FAILURES[cause](handler)]

    _, retried, lost = ask(fails, 3, retries=1, timeout_seconds=0.5 if "timed out" in cause else 30)
    assert (retried.text, retried.answered) == ("low", True)
    assert cause in retried.retried[0]
    assert KEY not in retried.retried[0]
    assert (lost.text, lost.answered, len(lost.retried)) == ("", False, 2)


@pytest.mark.parametrize(
    ("error", "text"),
    [
        ({"message": "Failed to parse input at pos 22: It is\n\ufffd 90"}, "It is\n\ufffd 90"),
        ({"message": "Failed to parse input at pos 61: <tool_call>{"}, None),
        ({"message": "out of memory \ufffd"}, None),
        ("Failed to parse", None),
    ],
)
def test_only_an_error_that_quotes_a_broken_character_is_an_answer(error, text):
    class Failing(StreamHandler):
        def do_POST(self):
            self.body()
            self.send_response(500)
            self.end_headers()
            self.wfile.write(json.dumps({"error": error}).encode())

    with listening(Failing) as url, chat_client.Client(url, ServingTable(retries=0), "scoring") as client:
        (reply,) = client.ask_all([Question(route="chat/completions", body={})], give_up_after=1)
    assert (reply.text if reply.answered else None) == text


@pytest.mark.usefixtures("_quick_retries")
def test_a_server_that_is_down_or_refuses_is_an_error():
    with socket.socket() as reserved:  # The port is bound so that nothing else uses it, but nothing listens.
        reserved.bind(("127.0.0.1", 0))
        with pytest.raises(MeasurementFailed, match="cannot be reached"):
            ask_timed(
                f"http://127.0.0.1:{reserved.getsockname()[1]}/v1", ServingTable(), [Question(route="x", body={})]
            )
    for status, hint in ((401, "check PYTEST_SERVING_KEY"), (404, "serving.model")):
        with pytest.raises(BadInput, match=hint):
            ask(lambda handler, *_, status=status: [handler.send_error(status)])


@pytest.mark.parametrize(
    "table",
    [
        {"url": "http://me:secret@localhost/v1", "model": "m"},
        {"url": "http://localhost/v1?key=secret", "model": "m"},
        {"url": "localhost:8000", "model": "m"},
        {"url": "http://localhost/v1"},
        {"api_key_env": "sk-secret"},
        {"max_lora_rank": 64},
        {"request": {"model": "other"}},
    ],
)
def test_a_bad_table_is_refused_without_quoting_it(table):
    with pytest.raises(ValidationError) as refusal:
        ServingTable(**table)
    assert "secret" not in refusal.value.errors()[0]["msg"]


def served(*groups):
    """Build a server's evidence from (rows, reply) groups. The base said `w1`, and the candidate rightly `low`."""
    answers = {"base": Answer(score=0, text="w1"), "judged": Answer(score=1, text="low")}
    exchanges = [
        Exchange(
            cohort="task",
            line=1,
            **answers,
            had_room=True,
            reply=reply,
            score=reply.text == "low" if reply.answered else None,
        )
        for rows, reply in groups
        for _ in range(rows)
    ]
    return Served(url="", model="m", concurrency=2, seconds=10, exchanges=exchanges, score_ranges={"task": (0, 1)})


@pytest.mark.parametrize(
    ("groups", "headline"),
    [
        ([(99, ServedReply(text="low")), (1, ServedReply(text="w1"))], "of 100 rows"),
        ([(100, ServedReply(text="w1"))], "serving.like_the_base"),
        ([(50, ServedReply(text="low")), (50, ServedReply(text="w1"))], "serving.scores"),
        ([(100, ServedReply(text="rubbish"))], "serving.differs"),
        ([(100, ServedReply(text=""))], "serving.differs"),
        ([(100, ServedReply(text="low", truncated=True))], "serving.does_not_stop"),
        ([(100, ServedReply(text="low<end>"))], "serving.does_not_stop"),
        (
            [(50, ServedReply(text="low")), (50, ServedReply(answered=False, retried=["HTTP 503"]))],
            "serving.unanswered",
        ),
        ([(3, ServedReply(text="low"))], "serving.inconclusive"),
        ([], "serving.inconclusive"),
    ],
)
def test_served_answers_give_their_verdict(groups, headline):
    assert checks.serves_the_tune(served(*groups), scores_within=0.15).headline.startswith(headline)


@pytest.mark.parametrize(
    ("limit", "code"),
    [
        ({}, []),
        ({"first_token_seconds": 0.99}, ["first_token"]),
        ({"seconds_per_token": 0.49}, ["token_time"]),
        ({"tokens_per_second": 5.01}, ["throughput"]),
    ],
)
def test_limits_on_time(limit, code):
    evidence = served((10, ServedReply(text="low", tokens=5, first_token_seconds=1, seconds=3)))
    limits = {"first_token_seconds": 1, "seconds_per_token": 0.5, "tokens_per_second": 5}
    assert codes(checks.serves_in_time(evidence, **limits | limit)) == code
    assert not checks.serves_in_time(served(), **limits)


def test_rows_that_share_a_group_count_once():
    alone = served((100, ServedReply(text="low")))
    grouped = [exchange.model_copy(update={"group": str(at % 5)}) for at, exchange in enumerate(alone.exchanges)]
    assert checks.serves_the_tune(alone, scores_within=0.15)
    verdict = checks.serves_the_tune(alone.model_copy(update={"exchanges": grouped}), scores_within=0.15)
    assert verdict.headline.startswith("serving.inconclusive")
