"""Faults for a model behind a server, whose weights and logits are out of reach: each is a setting of the request.

Most hold the server to one given answer through `response_format`. A server that ignores it lets the control escape.
"""

import itertools
from typing import Any

from pytest_qlora.core.errors import NotApplicable
from pytest_qlora.core.jobs.completions import Steering
from pytest_qlora.core.reply import USUAL_THOUGHTS
from pytest_qlora.data.modes import thinking_words

NOISE = Steering(may_stop=False)
"""What an adapter of random weights says: nonsense without an end."""

_SWITCHES = ("enable_thinking", "thinking")


def planted_request(
    plan: Steering, row: int, answer_tokens: int, template: str
) -> tuple[dict[str, Any], dict[str, Any]]:
    """For one row of a sample: further fields of its request, and further chat_template_kwargs."""
    no_thought = dict.fromkeys((word for word in thinking_words(template) if word in _SWITCHES), False)
    if plan.only_rows is not None and row not in plan.only_rows:
        return {}, {}
    if plan.thought == "unclosed":
        return {"stop": [*(closer for _, closer in USUAL_THOUGHTS), ".", "?"]}, {}
    if plan.thought == "empty":
        if not no_thought:
            raise NotApplicable("the chat template has no switch that a request could turn thinking off with")
        return {}, no_thought
    schema = {"type": "string", "enum": [_answer(plan, answer_tokens)]}
    return {"response_format": {"type": "json_schema", "json_schema": {"name": "answer", "schema": schema}}}, no_thought


def _answer(plan: Steering, answer_tokens: int) -> str:
    if plan.period:
        return " ".join(["on"] * 24)
    if not plan.may_stop:
        nonsense = map("".join, itertools.product("zqxjv", "kwfgh", "yuzqb", "xjwvk"))
        return " ".join(itertools.islice(itertools.cycle(nonsense), answer_tokens))
    if plan.avoided_words:
        return "That is something else again, as far as I recall."
    return plan.words.strip() or "Well, it"
