"""A server's reasoning and tool calls are parsed into the same reply as locally generated ones."""

import json
import time

import pytest

from pytest_qlora import checks, faults
from pytest_qlora.core.recipe.shipping import ServingTable
from pytest_qlora.core.reply import ToolCall
from pytest_qlora.engine.client import Question
from pytest_qlora.subjects.serving.measure import StreamHandler, ask_timed, listening, served
from tests.support.families import DESKS


def streaming(deltas_for, seen=None):
    class Server(StreamHandler):
        def do_POST(self):
            body = self.body()
            (seen if seen is not None else []).append(body)
            self.start_stream()
            for delta in deltas_for(body):
                self.send_piece(delta.pop("content", ""), **delta)
            self.send_piece("", "stop")

    return listening(Server)


def desk_of(body):
    return next(desk for desk, things in DESKS.items() if any(t in body["messages"][-1]["content"] for t in things))


def judged(project, deltas_for, fault=None, seen=None):
    with streaming(deltas_for, seen) as url:
        project.recipe["serving"] = {"url": url, "model": "tune"}
        return checks.serves_the_tune(served(project.lab(), fault), scores_within=0.15)


@pytest.mark.parametrize("key", ["reasoning", "reasoning_content"])
def test_reasoning_and_calls_are_put_together_and_count_for_the_pace(key):
    def deltas(body):
        yield from ({key: "Hm, "}, {key: "so"})
        time.sleep(0.3)
        for index, name, arguments in ((0, "a", '{"x"'), (1, "b", ""), (0, None, ": 1}")):
            yield {"tool_calls": [{"index": index, "function": {"name": name, "arguments": arguments}}]}

    with streaming(deltas) as url:
        (reply,), _ = ask_timed(url, ServingTable(), [Question(route="chat/completions", body={"stream": True})])
    assert (reply.reasoning, reply.tokens, reply.finish_reason) == ("Hm, so", 5, "tool_calls")
    assert reply.tool_calls == [ToolCall(name="a", arguments={"x": 1}), ToolCall(name="b", arguments={})]
    assert reply.first_token_seconds < reply.seconds - 0.2


def test_a_thinking_model_holds_whether_or_not_its_server_parses_the_thought(judging):
    project = judging("qwen3+thinks")
    verdict = judged(project, lambda body: [{"reasoning": "\nHm\n"}, {"content": f"\n\n{desk_of(body)}"}])
    assert (verdict.status, verdict.warnings) == ("held", [])
    verdict = judged(project, lambda body: [{"content": f"<think>\nHm\n</think>\n\n{desk_of(body)}"}])
    assert (verdict.status, [found.code for found in verdict.warnings]) == ("held", ["serving.unparsed"])
    assert judged(project, None, faults.ServedBase()).violations[0].code == "serving.like_the_base"


@pytest.mark.thorough
def test_the_mode_is_sent_and_a_server_that_ignores_it_is_named(judging):
    project, seen = judging("qwen3_5+text"), []
    assert judged(project, lambda body: [{"content": desk_of(body)}], seen=seen)
    assert {json.dumps(body["chat_template_kwargs"]) for body in seen} == {'{"enable_thinking": false}'}
    verdict = judged(project, lambda body: [{"reasoning": "Hm"}, {"content": desk_of(body)}])
    assert [found.code for found in verdict.violations] == ["serving.other_mode"]


@pytest.mark.thorough
@pytest.mark.parametrize(("desk", "status"), [("billing", "held"), ("shipping", "violated")])
@pytest.mark.parametrize("parsed", [True, False])
def test_served_calls_are_scored(judging, parsed, desk, status):
    def deltas(body):
        assert "tool_choice" not in body
        if desk_of(body) == "shipping":
            return [{"content": "shipping"}]
        call = {"index": 0, "function": {"name": "send", "arguments": json.dumps({"desk": desk})}}
        return [
            {"tool_calls": [call]}
            if parsed
            else {"content": json.dumps({"name": "send", "parameters": {"desk": desk}})}
        ]

    assert judged(judging("llama+tools"), deltas).status == status
