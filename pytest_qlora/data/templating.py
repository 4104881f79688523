"""A conversation as the text of a chat template, and where its answers lie in that text."""

import json
import os
import re
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from pytest_qlora.core.errors import BadInput
from pytest_qlora.core.rows import Message, Row

REASONING_KEYS = ("reasoning_content", "reasoning", "thinking")
_PROBE = [{"role": "user", "content": "QUESTION"}, {"role": "assistant", "content": "ANSWER"}]
_ONLY_PARTS: dict[str, bool] = {}


@dataclass(frozen=True)
class RenderedAnswer:
    turn: Message
    before: str
    """The prompt from which a server would generate it."""
    through: str
    """The conversation up to its end."""


@dataclass(frozen=True)
class Rendered:
    text: str
    answers: list[RenderedAnswer]


def template_source(tokenizer: Any) -> str:
    template = tokenizer.chat_template or ""
    return "".join(template.values()) if isinstance(template, dict) else str(template)


def answer_indices(messages: list[Message], first: int = 1) -> list[int]:
    """The turns to train on. OpenAI's format leaves one out with a weight of 0."""
    turns = enumerate(messages[first:], start=first)
    return [index for index, turn in turns if turn["role"] == "assistant" and turn.get("weight", 1) != 0]


def written_out(row: Row, template: str) -> list[Message]:
    """The row's turns, with reasoning, tools and calls as text where the template would silently leave them out."""
    messages = [*row.context, _with_reasoning(row.messages[-1], template)] if row.answered else row.messages
    if any("tool_calls" in turn for turn in messages) and "tool_calls" not in template:
        messages = [_as_plain_turn(turn) for turn in messages]
    if row.tools and "tools" not in template:
        listed = "\n".join(["<tools>", *(_json(tool["function"]) for tool in row.tools), "</tools>"])
        messages = [messages[0] | {"content": f"{listed}\n\n{messages[0]['content']}"}, *messages[1:]]
    return messages


def _with_reasoning(turn: Message, template: str) -> Message:
    """The turn with its reasoning under the key that the template reads, or else in its content."""
    reasoning = next((turn[key] for key in REASONING_KEYS if isinstance(turn.get(key), str) and turn[key]), None)
    if reasoning is None:
        return turn
    if keys := [key for key in REASONING_KEYS if re.search(rf"""\w\.{key}\b|["']{key}["']""", template)]:
        return dict.fromkeys(keys, reasoning) | turn
    if "<think>" in template and "</think>" not in turn["content"]:
        return turn | {"content": f"<think>\n{reasoning}\n</think>\n{turn['content']}"}
    return turn


def _json(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False, default=str)


def _as_plain_turn(turn: Message) -> Message:
    if turn["role"] == "tool":
        return {"role": "user", "content": f"<tool_response>\n{turn['content']}\n</tool_response>"}
    calls = [f"<tool_call>\n{_json(call['function'])}\n</tool_call>" for call in turn.get("tool_calls", [])]
    plain = {key: value for key, value in turn.items() if key != "tool_calls"}
    return plain | {"content": "\n".join(filter(None, [turn["content"], *calls]))}


def _in_parts(messages: list[Message]) -> list[Message]:
    return [turn | {"content": [{"type": "text", "text": turn["content"]}]} for turn in messages]


def _reads_only_parts(tokenizer: Any) -> bool:
    """Some templates for images go through a turn's parts, and find none in a string."""

    def shows(messages: list[Message]) -> bool:
        with suppress(Exception):  # A template can raise anything.
            return "QUESTION" in tokenizer.apply_chat_template(messages, tokenize=False)
        return False

    source = template_source(tokenizer)
    if source not in _ONLY_PARTS:
        _ONLY_PARTS[source] = not shows(_PROBE) and shows(_in_parts(_PROBE))
    return _ONLY_PARTS[source]


def _apply(row: Row, messages: list[Message], tokenizer: Any, *, open_answer: bool = False, **variables: Any) -> str:
    variables = row.chat_template_kwargs | variables
    if _reads_only_parts(tokenizer):
        messages = _in_parts(messages)
    try:
        return str(
            tokenizer.apply_chat_template(
                messages, tools=row.tools, tokenize=False, add_generation_prompt=open_answer, **variables
            )
        )
    except Exception as error:  # A template is a program, and can fail in any way.
        raise BadInput(f"the chat template refuses the row on line {row.line}: {error}") from None


def probe_text(tokenizer: Any, **variables: Any) -> str:
    """One short exchange; nothing if the template refuses it."""
    try:
        return _apply(Row(messages=_PROBE), _PROBE, tokenizer, **variables)
    except BadInput:
        return ""


def probe_reply(tokenizer: Any, turn: Message | None, mode: dict[str, Any], tools: Any = None) -> tuple[str, str]:
    """The prompt for one short question, and the exchange that ends in `turn`. Empty if the template raises."""
    row = Row(messages=[_PROBE[0], *filter(None, [turn])], tools=tools, chat_template_kwargs=mode)
    try:
        whole = _apply(row, written_out(row, template_source(tokenizer)), tokenizer) if turn else ""
        return render_prompt(row, tokenizer), whole
    except BadInput:
        return "", ""


def render_prompt(row: Row, tokenizer: Any) -> str:
    messages = written_out(row, template_source(tokenizer))
    return _apply(row, messages[:-1] if row.answered else messages, tokenizer, open_answer=True)


def render(row: Row, tokenizer: Any) -> Rendered:
    messages = written_out(row, template_source(tokenizer))
    text = _apply(row, messages, tokenizer)
    answers = []
    for index in answer_indices(messages):
        before = _apply(row, messages[:index], tokenizer, open_answer=True)
        through = text if index == len(messages) - 1 else _apply(row, messages[: index + 1], tokenizer)
        if not text.startswith(through):
            through = _as_history(text, before, through, tokenizer)
        answers.append(RenderedAnswer(messages[index], before, through))
    return Rendered(text, answers)


def _as_history(text: str, before: str, through: str, tokenizer: Any) -> str:
    """Templates that think write the last answer in one way and earlier ones in another. This finds an earlier one."""
    closing = probe_text(tokenizer).partition("ANSWER")[2]
    start = len(os.path.commonprefix([text, before]))  # noqa: RUF071 (these are no paths)
    # A closing that only the whole text ends in is that of the conversation, not of a turn.
    end = text.find(closing, start, len(text) - 1) if closing.strip() else -1
    return text[: end + len(closing)] if end >= 0 else through
