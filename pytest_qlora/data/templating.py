"""Rendering a conversation with a chat template, and finding where its answers are in the rendered text."""

import functools
import json
import os
import re
from bisect import bisect
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, replace
from datetime import datetime
from typing import Any

from pytest_qlora.core.errors import BadInput
from pytest_qlora.core.reply import without_thought
from pytest_qlora.core.rows import Message, Row

REASONING_KEYS = ("reasoning_content", "reasoning", "thinking")
_PROBE = [{"role": "user", "content": "QUESTION"}, {"role": "assistant", "content": "ANSWER"}]
_NEEDS_PARTS_BY_TEMPLATE: dict[str, bool] = {}
_DEFAULT_DAY = "2024-07-26"
"""The date that Llama 3's templates write when they have no `strftime_now`."""
_CLOCK_CODES = [f"%{code}" for code in (*"aAbBcdDeFHIjmMpRSTuUVwWxXyYzZ", "-d", "-m", "-H", "-I")]
_ANSWERS_PER_WINDOW = 8
_BEGUN_TAG = re.compile(r"<[^<>\s]*\Z")


@dataclass(frozen=True)
class RenderedAnswer:
    turn: Message
    start: int
    end: int
    """`start` and `end` are character offsets in the text, and include the template's closing of the turn."""
    as_served: bool
    """Whether the text before the answer equals the prompt that a server would generate it from."""


@dataclass(frozen=True)
class Rendered:
    text: str
    answers: list[RenderedAnswer]
    turns: list[Message]
    """The turns as they were passed to the template."""


def render(row: Row, tokenizer: Any) -> Rendered:
    """Render the whole conversation, and locate each answer that is trained on."""
    messages = written_out(row, template_source(tokenizer))
    text, trained = _apply(row, messages, tokenizer), answer_indices(messages)
    found = _in_windows(row, messages, text, tokenizer) if len(trained) > 2 * _ANSWERS_PER_WINDOW else None
    found = found or _locate_answers(row, messages, text, trained, tokenizer)
    return Rendered(text, [found[index] for index in trained], messages)


def render_prompt(row: Row, tokenizer: Any) -> str:
    """Render the prompt from which a server would generate the row's last answer."""
    messages = written_out(row, template_source(tokenizer))
    return _apply(row, messages[:-1] if row.answered else messages, tokenizer, open_answer=True)


def probe_text(tokenizer: Any, **variables: Any) -> str:
    """Render a two-turn sample chat. Return "" if the template raises."""
    try:
        return _apply(Row(messages=_PROBE), _PROBE, tokenizer, **variables)
    except BadInput:
        return ""


def probe_reply(tokenizer: Any, turn: Message | None, mode: dict[str, Any], tools: Any = None) -> tuple[str, str]:
    """Render a sample question twice: as a prompt, and answered by `turn`. Both are "" if the template raises."""
    row = Row(messages=[_PROBE[0], *filter(None, [turn])], tools=tools, chat_template_kwargs=mode)
    try:
        whole = _apply(row, written_out(row, template_source(tokenizer)), tokenizer) if turn else ""
        return render_prompt(row, tokenizer), whole
    except BadInput:
        return "", ""


def template_source(tokenizer: Any) -> str:
    """Return the chat template's text. Several named templates are joined into one string."""
    template = tokenizer.chat_template or ""
    return "".join(template.values()) if isinstance(template, dict) else str(template)


def stop_the_clock(tokenizer: Any, day: str | None = None) -> None:
    """Fix the date that the template sees, so that today's prompts equal the ones that were cached yesterday.

    transformers cannot pass a function to a template, so a macro replaces `strftime_now`. The macro is not saved with
    the template.
    """
    if reads_the_clock(template_source(tokenizer)):
        now = datetime.fromisoformat(day or _DEFAULT_DAY)
        filled = "".join(f" | replace({code!r}, {now.strftime(code)!r})" for code in _CLOCK_CODES)
        clock = clock_macro(f"{{{{ format{filled} }}}}")
        tokenizer.get_chat_template = functools.partial(_with_clock, clock, tokenizer.get_chat_template)


def reads_the_clock(template: str) -> bool:
    return "strftime_now" in template


def clock_macro(body: str) -> str:
    """Return a Jinja macro that replaces `strftime_now` when it is put before a template."""
    return f"{{% macro strftime_now(format) %}}{body}{{% endmacro %}}"


def answer_indices(messages: list[Message], first: int = 1) -> list[int]:
    """List the indices of the assistant turns to train on. OpenAI's format excludes a turn with `"weight": 0`."""
    turns = enumerate(messages[first:], start=first)
    return [index for index, turn in turns if turn["role"] == "assistant" and turn.get("weight", 1) != 0]


def written_out(row: Row, template: str) -> list[Message]:
    """Return the row's turns, with reasoning, tools and calls moved into the text if the template would drop them."""
    messages = [*row.context, _with_reasoning(row.messages[-1], template)] if row.answered else row.messages
    if any("tool_calls" in turn for turn in messages) and "tool_calls" not in template:
        messages = [_as_plain_turn(turn) for turn in messages]
    if row.tools and "tools" not in template:
        listed = "\n".join(["<tools>", *(_json(tool["function"]) for tool in row.tools), "</tools>"])
        messages = [messages[0] | {"content": f"{listed}\n\n{messages[0]['content']}"}, *messages[1:]]
    return messages


def _with_clock(clock: str, get_template: Callable[..., str], *args: Any, **kwargs: Any) -> str:
    return clock + get_template(*args, **kwargs)


def _with_reasoning(turn: Message, template: str) -> Message:
    """Put the turn's reasoning under the key that the template reads, or else into its content."""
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
    """Whether the template needs content as a list of parts. Some multimodal templates render nothing for a string."""

    def shows(messages: list[Message]) -> bool:
        with suppress(Exception):  # A template can raise anything.
            return "QUESTION" in tokenizer.apply_chat_template(messages, tokenize=False)
        return False

    source = template_source(tokenizer)
    if source not in _NEEDS_PARTS_BY_TEMPLATE:
        _NEEDS_PARTS_BY_TEMPLATE[source] = not shows(_PROBE) and shows(_in_parts(_PROBE))
    return _NEEDS_PARTS_BY_TEMPLATE[source]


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


def _locate_answers(
    row: Row, turns: list[Message], text: str, indices: list[int], tokenizer: Any
) -> dict[int, RenderedAnswer]:
    """Locate each answer by rendering the conversation up to that turn twice, without the answer and with it."""
    found, end = {}, 0
    for index in indices:
        before = _apply(row, turns[:index], tokenizer, open_answer=True)
        through = text if index == len(turns) - 1 else _apply(row, turns[: index + 1], tokenizer)
        as_served = text.startswith(before)
        start = len(before) if as_served else _start_after_question(row, turns[:index], text, before, end, tokenizer)
        end = (
            len(through)
            if text.startswith(through)
            else _end_of_earlier_answer(turns[index], text, start, through, tokenizer)
        )
        found[index] = RenderedAnswer(turns[index], start, end := max(start, end), as_served)
    return found


def _in_windows(row: Row, turns: list[Message], text: str, tokenizer: Any) -> dict[int, RenderedAnswer] | None:
    """Locate the answers a few turns at a time, so that a long conversation takes linear and not quadratic time.

    Besides its own answers, a window has the system prompt, the question and answer before them, and an answer and a
    question after them. Return None if the template renders any window differently from the whole text.
    """
    said, asked = ([at for at, turn in enumerate(turns) if turn["role"] == role] for role in ("assistant", "user"))
    if not asked or said[0] < asked[0]:
        return None
    found: dict[int, RenderedAnswer] = {}
    for first in range(0, len(said), _ANSWERS_PER_WINDOW):
        own, anchor = said[first : first + _ANSWERS_PER_WINDOW], said[first - 1 : first]
        last = next(iter(said[first + _ANSWERS_PER_WINDOW :]), len(turns) - 1)
        lead = [*range(asked[0]), asked[bisect(asked, anchor[0]) - 1]] if anchor else []
        kept = [*lead, *range(anchor[0] if anchor else 0, last + 1), *asked[bisect(asked, last) :][:1]]
        window = [turns[at] for at in kept]
        try:
            part = _apply(row, window, tokenizer)
            answers = list(_locate_answers(row, window, part, list(map(kept.index, anchor + own)), tokenizer).values())
        except BadInput:
            return None
        here, there = (answers.pop(0).end, found[anchor[0]].end) if anchor else (0, 0)
        if not text.startswith(part[here : answers[-1].end], there):
            return None
        for at, answer in zip(own, answers, strict=True):
            found[at] = replace(answer, start=answer.start - here + there, end=answer.end - here + there)
    return found


def _common_prefix_length(first: str, second: str) -> int:
    """Return the length of the common prefix, leaving out a tag that only begins alike, as <think> and </think> do."""
    common = os.path.commonprefix([first, second])  # noqa: RUF071 (these are not paths)
    begun = _BEGUN_TAG.search(common[-32:]) if len(common) < min(len(first), len(second)) else None
    return len(common) - (len(begun[0]) if begun else 0)


def _start_after_question(row: Row, asked: list[Message], text: str, before: str, earliest: int, tokenizer: Any) -> int:
    """Find where an answer starts when the text differs from the served prompt, perhaps well before the answer."""
    shared, question = _common_prefix_length(text, before), asked[-1]["content"].strip()
    marked = _apply(row, [*asked[:-1], asked[-1] | {"content": "QUESTION"}], tokenizer, open_answer=True)
    opening = marked.rpartition("QUESTION")[2]
    if question and before.endswith(opening) and shared < len(before) - len(opening):
        ending = re.compile(rf"{re.escape(question)}\s*?(?={re.escape(opening[:3])})")
        if found := ending.search(text, max(earliest, shared - len(question))):
            return found.end() + _common_prefix_length(text[found.end() : found.end() + len(opening)], opening)
    return shared


def _end_of_earlier_answer(turn: Message, text: str, start: int, through: str, tokenizer: Any) -> int:
    """Find where an earlier answer ends, in a template that renders it differently once it is not the last.

    Templates for reasoning models do that.
    """
    closing, said = probe_text(tokenizer).partition("ANSWER")[2], without_thought(turn["content"]).strip()
    # A closing that occurs only at the very end of the text closes the conversation, and not a turn.
    if closing.strip() and (end := text.find(closing, start, len(text) - 1)) >= 0:
        return end + len(closing)
    # A tool call, for example, is found by its last characters.
    said = said if said and said in through else through[-32:]
    if (at := text.find(said, start)) >= 0:
        return at + len(said) + _common_prefix_length(text[at + len(said) :], through.rpartition(said)[2])
    return _common_prefix_length(text, through)
