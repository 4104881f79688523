"""Conversations in OpenAI's, ShareGPT's and Anthropic's spellings, brought to the one that chat templates take."""

import ast
import json
from typing import Any

from pytest_qlora.core.limits import is_too_deep
from pytest_qlora.core.rows import Message, cell_key, is_absent, key_of
from pytest_qlora.core.text import excerpt, nearest
from pytest_qlora.data.reading.records import MOST_DEPTH, TOO_DEEP

_ROLES = {
    **{role: role for role in ("system", "developer", "user", "assistant", "tool", "ipython", "environment")},
    **dict.fromkeys(("human", "prompter"), "user"),
    **dict.fromkeys(("gpt", "chatgpt", "bing", "bard", "bot", "model", "ai", "function_call"), "assistant"),
    **dict.fromkeys(("function", "observation", "function_response", "tool_response"), "tool"),
}
TRAIN_FLAGS = ("weight", "loss_weight", "train", "training", "loss")
"""The keys with which OpenAI, LLaMA-Factory, axolotl and ms-swift leave a turn out of the loss."""
_READ = ("role", "from", "content", "value", "tool_calls", "function_call")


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
    if is_too_deep(parsed, MOST_DEPTH):
        raise ValueError(TOO_DEEP)
    try:
        json.dumps(parsed, ensure_ascii=False).encode()
    except (TypeError, ValueError):
        raise ValueError(f"{what} is not valid JSON: {excerpt(value, 60)}") from None
    return parsed


def is_conversation(value: Any) -> bool:
    first = value[0] if isinstance(value, list) and value else None
    return isinstance(first, dict) and any(key_of(str(key)) in ("role", "from") for key in first)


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
    given = {str(key): value for key, value in given.items()}
    fields = {key_of(key): value for key, value in given.items() if value is not None}
    name = key_of(str(fields.get("role", fields.get("from", ""))))
    if name not in _ROLES:
        raise ValueError(f"unknown role {excerpt(name, 40)}{nearest(name, _ROLES)}" if name else 'a turn has no "role"')
    content, calls = fields.get("content", fields.get("value")), _listed(fields.get("tool_calls"), '"tool_calls"')
    calls += _listed(fields.get("function_call"), '"function_call"')
    if name == "function_call":
        content, calls = "", _listed(content, "a function call")
    elif isinstance(content, list) and _ROLES[name] != "tool":
        calls += _parts_of(content, "tool_use")
        calls += [structure(part.get("value"), "a tool call") for part in _parts_of(content, "tool_call")]
        if thoughts := [*_parts_of(content, "reasoning"), *_parts_of(content, "thinking")]:
            given["reasoning_content"] = "".join(_text_of(part) or "" for part in thoughts)
        if any(_is_switched_off(part) for part in _parts_of(content, "text")):
            given["train_detail"] = True
        content = "".join(map(_part, content))
    elif isinstance(content, list) and all(isinstance(part, dict) and part.get("type") == "text" for part in content):
        content = "".join(map(_part, content))
    elif is_absent(content):
        if not calls and not {"content", "value"} & set(map(key_of, given)):
            raise ValueError(f'a turn has no "content": {given!r:.60}')
        content = ""
    turn: Message = {"role": _ROLES[name], "content": as_text(content, "a turn")}
    turn |= {key: value for key, value in given.items() if value is not None and key_of(key) not in _READ}
    if _is_switched_off(given):
        turn["weight"] = given["weight"] if given.get("weight") == 0 else 0
    return turn | {"tool_calls": [_call(call) for call in calls]} if calls else turn


def _is_switched_off(turn: dict[Any, Any]) -> bool:
    flags = {key_of(str(key)): value for key, value in turn.items()}
    off = any(cell_key(flags.get(name)) in ("0", "false") for name in TRAIN_FLAGS)
    return off or cell_key(flags.get("masked")) == "true"


def _parts_of(content: list[Any], kind: str) -> list[dict[str, Any]]:
    return [part for part in content if isinstance(part, dict) and part.get("type") == kind]


def _text_of(part: dict[str, Any]) -> str | None:
    return next((part[key] for key in ("text", "value", "thinking") if isinstance(part.get(key), str)), None)


def _listed(value: Any, what: str) -> list[Any]:
    parsed = structure(value, what) if value else []
    return list(parsed) if isinstance(parsed, list) else [parsed]


def _part(part: Any) -> str:
    if isinstance(part, str):
        return part
    kind = part.get("type") if isinstance(part, dict) else type(part).__name__
    if kind in ("text", "input_text", "output_text", None):
        if (text := _text_of(part)) is None:
            raise ValueError(f'a content part has no "text": {part!r:.60}')
        return text
    if kind == "refusal":
        return as_text(part.get("refusal"), "a refusal")
    if kind in ("tool_use", "tool_call", "reasoning", "thinking"):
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
