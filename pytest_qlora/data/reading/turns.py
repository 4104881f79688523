"""Conversations in OpenAI's, ShareGPT's and Anthropic's spellings, brought to the one that chat templates take."""

import ast
import json
import math
from typing import Any

from pytest_qlora.core.rows import Message
from pytest_qlora.core.text import excerpt, nearest
from pytest_qlora.data.reading.records import TOO_DEEP, is_too_deep, key_of

_ROLES = {
    **{role: role for role in ("system", "developer", "user", "assistant", "tool", "ipython", "environment")},
    **dict.fromkeys(("human", "prompter"), "user"),
    **dict.fromkeys(("gpt", "chatgpt", "bing", "bard", "bot", "model", "ai", "function_call"), "assistant"),
    **dict.fromkeys(("function", "observation", "function_response", "tool_response"), "tool"),
}
_READ = ("role", "from", "content", "value", "tool_calls", "function_call")


def is_absent(value: Any) -> bool:
    """pandas writes a missing value as NaN."""
    return value is None or (isinstance(value, float) and math.isnan(value))


def as_text(value: Any, what: str) -> str:
    """A number or a structure, such as a class or a JSON answer, is written as JSON."""
    if isinstance(value, str):
        return value
    if is_absent(value):
        raise ValueError(f"{what} has no value")
    if isinstance(value, bytes):
        return value.decode()
    return json.dumps(value, ensure_ascii=False, default=str) if isinstance(value, bool | dict | list) else str(value)


def structure(value: Any, what: str) -> Any:
    """A list or an object, which a table holds as JSON, or as Python's `repr` if pandas wrote it."""
    if not isinstance(value, str):
        return value
    try:
        try:
            parsed = json.loads(value)
        except ValueError:
            parsed = ast.literal_eval(value.strip())
    except (RecursionError, MemoryError):
        raise ValueError(TOO_DEEP) from None
    except (ValueError, SyntaxError, TypeError):
        raise ValueError(f"{what} is not valid JSON: {excerpt(value, 60)}") from None
    if is_too_deep(parsed):
        raise ValueError(TOO_DEEP)
    try:
        json.dumps(parsed, ensure_ascii=False).encode()
    except (TypeError, ValueError):
        raise ValueError(f"{what} is not valid JSON: {excerpt(value, 60)}") from None
    return parsed


def is_conversation(value: Any) -> bool:
    first = value[0] if isinstance(value, list) and value else None
    return isinstance(first, dict) and any(key_of(key) in ("role", "from") for key in first)


def read_turns(value: Any, what: str) -> list[Message]:
    turns = structure(value, what)
    if not isinstance(turns, list) or not turns:
        raise ValueError(f"{what} should be a list of turns, not {turns!r:.40}")
    return [_turn(turn) for turn in turns]


def _turn(given: Any) -> Message:
    if isinstance(given, str) and given.startswith("{"):  # How Parquet holds turns that differ in their keys.
        given = structure(given, "a turn")
    if not isinstance(given, dict):
        raise ValueError(f'a turn is an object with "role" and "content", not {given!r:.60}')
    if len(given) == 2 and given.get("role") in ("user", "assistant", "system") and type(given.get("content")) is str:
        return given
    fields = {key_of(key): value for key, value in given.items() if value is not None}
    name = key_of(fields.get("role", fields.get("from", "")))
    if name not in _ROLES:
        raise ValueError(f"unknown role {excerpt(name, 40)}{nearest(name, _ROLES)}" if name else 'a turn has no "role"')
    content, calls = fields.get("content", fields.get("value")), _listed(fields.get("tool_calls"), '"tool_calls"')
    calls += _listed(fields.get("function_call"), '"function_call"')
    if name == "function_call":
        content, calls = "", _listed(content, "a function call")
    elif isinstance(content, list) and _ROLES[name] != "tool":
        calls += [part for part in content if isinstance(part, dict) and part.get("type") == "tool_use"]
        content = "".join(map(_part, content))
    elif isinstance(content, list) and all(isinstance(part, dict) and part.get("type") == "text" for part in content):
        content = "".join(map(_part, content))
    elif is_absent(content):
        if not calls and not {"content", "value"} & set(map(key_of, given)):
            raise ValueError(f'a turn has no "content": {given!r:.60}')
        content = ""
    turn = {"role": _ROLES[name], "content": as_text(content, "a turn")}
    turn |= {key: value for key, value in given.items() if value is not None and key_of(key) not in _READ}
    return turn | {"tool_calls": [_call(call) for call in calls]} if calls else turn


def _listed(value: Any, what: str) -> list[Any]:
    parsed = structure(value, what) if value else []
    return list(parsed) if isinstance(parsed, list) else [parsed]


def _part(part: Any) -> str:
    if isinstance(part, str):
        return part
    kind = part.get("type") if isinstance(part, dict) else type(part).__name__
    if kind in ("text", "input_text", "output_text", None) and isinstance(part.get("text"), str):
        return str(part["text"])
    if kind == "refusal":
        return as_text(part.get("refusal"), "a refusal")
    if kind == "tool_use":
        return ""
    if kind == "tool_result":
        result = part.get("content")
        return "".join(map(_part, result)) if isinstance(result, list) else as_text(result, "a tool's result")
    raise ValueError(f"a content part of type {excerpt(str(kind), 40)} is not text, and only text is read")


def _call(given: Any) -> dict[str, Any]:
    function = given.get("function") or given if isinstance(given, dict) else None
    if not isinstance(function, dict) or not isinstance(function.get("name"), str):
        raise ValueError(f'a tool call needs a "name": {given!r:.60}')
    # OpenAI holds the arguments as JSON text, which a chat template would quote a second time.
    arguments = function.get("arguments") or function.get("parameters") or function.get("input") or {}
    called = {"name": function["name"], "arguments": structure(arguments, f"the call of {function['name']:.40}")}
    return {"type": "function", "function": called} | ({"id": given["id"]} if given.get("id") else {})


def read_tools(value: Any) -> list[dict[str, Any]] | None:
    tools = [] if is_absent(value) else _listed(value, '"tools"')
    if not all(isinstance(tool, dict) for tool in tools):
        raise ValueError(f'"tools" should be a list of schemas, not {value!r:.40}')
    return [tool if "function" in tool else {"type": "function", "function": tool} for tool in tools] or None
