"""Replies are read in the markup of every chat template that TRL ships."""

import functools
import importlib.util
import re
from pathlib import Path

import pytest

from pytest_qlora.core.reply import Reply, ToolCall
from pytest_qlora.core.rows import Row
from pytest_qlora.data.modes import fitting_mode, modes_of
from pytest_qlora.data.templating import probe_reply
from pytest_qlora.subjects.quality.scorers.values import makes_the_calls
from tests.support import families

_FOLDER = Path(importlib.util.find_spec("trl").origin).parent / "chat_templates"
TEMPLATES = sorted(file.stem for file in _FOLDER.glob("*.jinja") if not file.stem.endswith("_training"))
SAID = "Two words"
_TYPES = {"city": "string", "zip": "string", "days": "integer", "metric": "boolean", "tags": "array"}
_SCHEMA = {"type": "object", "properties": {key: {"type": kind, "description": "A."} for key, kind in _TYPES.items()}}
TOOLS = [{"type": "function", "function": {"name": "get_weather", "description": "It.", "parameters": _SCHEMA}}]
CALLS = [
    ToolCall(name="get_weather", arguments={"city": "São Paulo, SP", "zip": "10115", "days": 3, "metric": True}),
    ToolCall(name="get_weather", arguments={"city": "Oslo", "tags": ["a", "b"]}),
]


def turn(content="", calls=(), **more):
    written = [{"type": "function", "id": f"abcdefgh{at}", "function": dict(call)} for at, call in enumerate(calls)]
    return {"role": "assistant", "content": content, **more} | ({"tool_calls": written} if calls else {})


@functools.cache
def markup_of(name):
    from pytest_qlora.engine.worker.markup import Markup

    tokenizer = families.tokenizer_with(families.template_named(name), ["<eos>"], "<bos>", ["\n\n"])
    # A maker's generation config names the tag that follows an answer, and those that hand over to a tool.
    after = probe_reply(tokenizer, turn(SAID), {})[1].partition(SAID)[2]
    stops = ["<eos>", *re.findall(r"<[^<>]+>", after)[-1:], "<|call|>", "<|tool_response>", "<|eom_id|>"]
    tokenizer.add_special_tokens({"additional_special_tokens": stops})
    return Markup(tokenizer, tokenizer.convert_tokens_to_ids(stops)), stops


def read_back(name, written, tools=None, cut_after=None):
    """Render the turn and parse it again, in each mode in which the template writes it after the prompt."""
    markup, stops = markup_of(name)
    row = Row(messages=[{"role": "user", "content": "QUESTION"}, written], tools=tools)
    for mode in modes_of(markup.tokenizer):
        prompt, whole = probe_reply(markup.tokenizer, written, mode, tools)
        if prompt and whole.startswith(prompt):
            text = re.match(f"(?s).*?({'|'.join(map(re.escape, stops))})", whole[len(prompt) :] + "<eos>")[0]
            text = "".join(text.partition(cut_after)[:2]) if cut_after else text
            ids = markup.tokenizer([prompt, text], add_special_tokens=False)["input_ids"]
            yield text, markup.generation(row, *ids, finite=True)


@pytest.mark.thorough
@pytest.mark.parametrize("name", TEMPLATES)
def test_what_a_template_writes_is_read_back(name):
    for _, reply in read_back(name, turn(SAID)):
        assert (reply.text.strip(), reply.reasoning, reply.markers, reply.finish_reason) == (SAID, "", [], "stop")
    thinking = turn(SAID, reasoning_content="Let me see")
    for text, reply in read_back(name, thinking):
        assert (reply.text.strip(), reply.reasoning) == (SAID, "Let me see" * ("Let me see" in text))
    for text, reply in read_back(name, thinking, cut_after="Let me"):
        assert "Let me" not in text or (reply.text, reply.open_thought, reply.truncated) == ("", True, True)
    for calls in (CALLS[:1], CALLS):
        for text, reply in read_back(name, turn(calls=calls), TOOLS):
            written = [call for call in calls if call.arguments["city"][-4:] in text]
            assert (reply.tool_calls, reply.text.strip()) == (written, ""), text
    for _, reply in read_back(name, turn(SAID), TOOLS):
        assert (reply.text.strip(), reply.tool_calls) == (SAID, [])


@pytest.mark.parametrize(
    "name", ["qwen3", "qwen3_5_think", "gptoss", "gemma4_v5", "glm4_7", "nemotron_3_nano", "mistral_medium_3_5"]
)
def test_the_samples_of_these_templates_do_hold_a_thought_and_a_call(name):
    thinking = turn(calls=CALLS[:1], reasoning_content="Let me see")
    assert ("Let me see", CALLS[:1]) in [(r.reasoning, r.tool_calls) for _, r in read_back(name, thinking, TOOLS)]


@pytest.mark.parametrize("name", ["deepseek_r1_distill", "olmo3_think", "qwen3_thinking_2507", "qwen3_5_think"])
def test_a_thought_that_the_prompt_opens_is_no_part_of_the_answer(name):
    markup, _ = markup_of(name)
    prompt = probe_reply(markup.tokenizer, None, {})[0]
    assert prompt.rstrip().endswith("<think>")

    def read(text):
        return markup.generation(None, *markup.tokenizer([prompt, text])["input_ids"], finite=True)

    whole, cut = read("Hm, Paris?\n</think>\n\nRome<eos>"), read("Hm, Paris")
    assert (whole.reasoning, whole.text, whole.open_thought) == ("Hm, Paris?", "Rome", False)
    assert markup.tokenizer.decode(whole.answer_tokens) == "Rome"
    assert (cut.reasoning, cut.text, cut.open_thought) == ("Hm, Paris", "", True)


@pytest.mark.parametrize(
    ("name", "reasoning", "mode"),
    [
        ("qwen3_5_think", None, {"enable_thinking": False}),
        ("qwen3_5_think", "Hm", {}),
        ("qwen3_5_nothink", None, {}),
        ("qwen3_5_nothink", "Hm", {"enable_thinking": True}),
        ("glm4_7", None, {"enable_thinking": False}),
        ("qwen3", None, {}),
        ("llama3_1", None, {}),
    ],
)
def test_the_mode_is_the_one_whose_prompt_begins_the_rows(name, reasoning, mode):
    rows = [Row(messages=row["messages"]) for row in families.rows([], thought=reasoning)[:3]]
    assert fitting_mode(rows, markup_of(name)[0].tokenizer) == mode


def changed(**arguments):
    return [ToolCall(name="get_weather", arguments=CALLS[0].arguments | arguments), CALLS[1]]


@pytest.mark.parametrize(
    ("due", "reply", "right"),
    [
        (CALLS, Reply(tool_calls=CALLS[::-1]), True),
        (CALLS, Reply(tool_calls=changed(days=3.0), text="Let me look."), True),
        (CALLS, Reply(tool_calls=changed(days="3")), False),
        (CALLS, Reply(tool_calls=changed(metric=1)), False),
        (CALLS, Reply(tool_calls=changed(more=1)), False),
        (CALLS, Reply(tool_calls=CALLS[:1]), False),
        (CALLS[:1], Reply(tool_calls=CALLS[:1] * 2), False),
        (CALLS[:1], Reply(tool_calls=[CALLS[0].model_copy(update={"name": "other"})]), False),
        (CALLS[:1], Reply(text=str(CALLS[0])), False),
        ([], Reply(text="Other words"), True),
        ([], Reply(tool_calls=CALLS[:1]), False),
        ([], Reply(text="Sure", call_text='<tool_call>{"name": '), False),
        ([], Reply(), False),
    ],
)
def test_the_scorer_of_calls(due, reply, right):
    row = Row(messages=[{"role": "user", "content": "?"}, turn("" if due else SAID, due)], tools=TOOLS)
    assert makes_the_calls(row, reply) is right
