"""Parsing tool calls in the format that a chat template writes them in."""

import ast
import contextlib
import copy
import functools
import json
import re
from collections.abc import Callable, Iterator
from typing import Any

from pytest_qlora.core.reply import ToolCall
from pytest_qlora.core.rows import Row

TAG = re.compile(r"<[^<>\n]+>|\[/?[A-Z_]{2,}\]")

_NAME, _ARGUMENTS = "sample_tool", {"first_key": "FIRST", "second_key": "SECOND"}
_TEXT = {"type": "string", "description": "Text."}
_SCHEMA = {"type": "object", "properties": dict.fromkeys(_ARGUMENTS, _TEXT)}
SAMPLE_TOOLS = [{"type": "function", "function": {"name": _NAME, "description": "A sample.", "parameters": _SCHEMA}}]
SAMPLE_CALL = {"type": "function", "id": "abcdefghi", "function": {"name": _NAME, "arguments": _ARGUMENTS}}
_USUAL = f"<tool_call>\n{json.dumps(SAMPLE_CALL['function'])}\n</tool_call>"
"""The format that is assumed if a template does not render tool calls."""
_UNREADABLE = (ValueError, SyntaxError, LookupError, TypeError, AttributeError, RecursionError, MemoryError)
"""The errors of parsing a malformed call. Python's parser reports too much nesting as a MemoryError."""

Tools = list[dict[str, Any]] | None
Reader = Callable[[str, Tools], Iterator[ToolCall]]


class CallFormat:
    """The format of one template's tool calls, learnt from a rendered sample.

    A call counts only after the template's own opening tag, because no server would run it otherwise.
    """

    def __init__(self, tokenizer: Any, sample: str, ordinary: str) -> None:
        """`sample` is SAMPLE_CALL as the template writes it. Tags that also occur in `ordinary` mark no call."""
        self._tokenizer = tokenizer
        self._sample = sample if _NAME in sample and "FIRST" in sample else _USUAL
        self._head = self._sample[: self._sample.rindex(_NAME, 0, self._sample.index("FIRST"))]
        tags = [tag for tag in TAG.findall(self._head) if tag not in ordinary]
        unmarked = TAG.split(self._head)[-1].strip()
        self._opener = tags[0] if tags else "" if "{" in unmarked else unmarked
        self._closer = "".join(TAG.findall(self._sample.partition("SECOND")[2])[-1:])
        readers = (self._objects, self._named_objects, self._python, self._tagged)
        own = self._sample[self._sample.index(self._opener) :]
        expected = [ToolCall(name=_NAME, arguments=_ARGUMENTS)]
        self._reader = next((reader for reader in readers if _attempt(reader, own, None) == expected), None)

    def split(self, text: str, stop: str, row: Row | None) -> tuple[str, str, list[ToolCall]]:
        """Return the text before the calls, the calls' text and the parsed calls. `stop` is the token after `text`."""
        if self._opener:
            start = text.find(self._opener)
        else:  # Bare JSON counts as a call only if the row has tools or expects calls.
            about = row is not None and (row.tools or row.calls)
            start = 0 if about and re.match(r'\s*(<[^<>]+>)?\s*\{\s*"(name|type)"', text) else -1
        if start < 0:
            return text, "", []
        written, tools = text[start:], row.tools if row else None
        calls = _attempt(self._by_the_library, written + stop, tools)
        if not calls and self._reader and self._closer in written + stop:
            calls = _attempt(self._reader, written, tools)
        # Some formats also name the tool in a header before the call, which is no part of the answer.
        header = rf"({TAG.pattern})+{re.escape(calls[0].name)}\Z" if calls else r"\Z"
        return re.sub(header, "", text[:start]), written, calls

    def last_in(self, conversation: str) -> str:
        """Return the text of the calls at the end of a rendered sample conversation."""
        turn = conversation.rpartition("QUESTION")[2]
        return turn[max(0, turn.find(self._opener or "{")) :]

    @functools.cached_property
    def _response_template(self) -> Any:
        from trl.chat_template_utils import add_response_schema

        with contextlib.suppress(ValueError):  # TRL does not know the template.
            return add_response_schema(copy.copy(self._tokenizer)).response_template
        return getattr(self._tokenizer, "response_template", None)

    def _by_the_library(self, text: str, tools: Tools) -> Iterator[ToolCall]:
        """Parse calls with transformers' response parser, if there is one for this template."""
        if self._response_template:
            parsed = self._tokenizer.parse_response(text, self._response_template, prefix="", tools=tools)
            for call in parsed.get("tool_calls") or ():
                name, arguments = call["function"]["name"], call["function"].get("arguments") or {}
                if self._reader == self._tagged:  # The library leaves a list in Python's syntax as text.
                    arguments = {
                        key: _typed(value, _schema(tools, name, key) or _TEXT) for key, value in arguments.items()
                    }
                yield ToolCall(name=name, arguments=arguments)

    def _objects(self, text: str, tools: Tools) -> Iterator[ToolCall]:
        """Parse calls such as `{"name": "route", "arguments": {"desk": "billing"}}`, using the sample's keys."""
        sample = next(found for found in _json_objects(self._sample) if _NAME in found.values())
        name, arguments = (next(key for key in sample if sample[key] == value) for value in (_NAME, _ARGUMENTS))
        for found in _json_objects(text):
            yield ToolCall(name=found[name], arguments=found.get(arguments) or {})

    def _by_name(self, text: str) -> Iterator[tuple[str, str]]:
        """Yield each call's name, and the text from there to the next call."""
        before = re.search(r"(<[^<>]*>?|\[[A-Z_]+\])?[^<>\]]*\Z", self._head)
        pieces = re.split(rf"{_loosely(before[0] if before else '')}\s*([\w.-]+)", text)
        return zip(pieces[1::2], pieces[2::2], strict=True)

    def _named_objects(self, text: str, tools: Tools) -> Iterator[ToolCall]:
        """Parse calls such as `route[ARGS]{"desk": "billing"}`. Keys may be bare, and a tag may stand for quotes."""
        from transformers.utils.chat_parsing.content_parsers import parse_content

        quote = re.search(f"({TAG.pattern})FIRST\\1", self._sample)
        dialect = {"string_delims": [[quote[1]] * 2], "unquoted_keys": True} if quote else {}
        for name, rest in self._by_name(text):
            body = rest[rest.index("{") : rest.rindex("}") + 1]
            yield ToolCall(name=name, arguments=parse_content(body, "json", dialect))

    def _python(self, text: str, tools: Tools) -> Iterator[ToolCall]:
        """Parse calls such as `route(desk="billing")`, one to a line or in a list."""
        body = text.removeprefix(self._opener)
        statements: list[Any] = ast.parse((body.rpartition(self._closer)[0] if self._closer else body).strip()).body
        for statement in statements:
            for call in getattr(statement.value, "elts", [statement.value]):
                if call.args:
                    raise ValueError("an argument has no name")
                values = {key.arg: ast.literal_eval(_JsonConstants().visit(key.value)) for key in call.keywords}
                yield ToolCall(name=ast.unparse(call.func), arguments=json.loads(json.dumps(values)))

    def _tagged(self, text: str, tools: Tools) -> Iterator[ToolCall]:
        """Parse arguments such as `<parameter=desk>billing</parameter>`. The tool's schema says which are strings."""
        before, _, after = self._sample.partition("first_key")
        between, _, after = after.partition("FIRST")
        opens, closes = _loosely(before[before.rindex("<") :]), re.escape(TAG.findall(after)[0])
        argument = re.compile(rf"{opens}([\w.-]+)(?:[^>]*>){{{between.count('>')}}}(.*?){closes}", re.DOTALL)
        for name, rest in self._by_name(text):
            values = {key: _typed(value.strip(), _schema(tools, name, key)) for key, value in argument.findall(rest)}
            yield ToolCall(name=name, arguments=values)


class _JsonConstants(ast.NodeTransformer):
    """Lets a call in Python's syntax use JSON's `true`, `false` and `null`."""

    def visit_Name(self, node: ast.Name) -> ast.Constant:
        return ast.Constant({"true": True, "false": False, "null": None}[node.id])


def _attempt(reader: Reader, text: str, tools: Tools) -> list[ToolCall]:
    """Return the calls that `reader` finds in the text, or no calls at all if any of them is malformed."""
    try:
        return list(reader(text, tools))
    except (*_UNREADABLE, RuntimeError):
        return []


def _loosely(text: str) -> str:
    """Return a pattern that matches the text with any amount of white space between its words."""
    return r"\s*".join(map(re.escape, text.split()))


def _json_objects(text: str) -> Iterator[dict[str, Any]]:
    end = 0
    while (start := text.find("{", end)) >= 0:
        found, end = json.JSONDecoder().raw_decode(text, start)
        yield found


def _schema(tools: Tools, name: str, argument: str) -> dict[str, Any]:
    tool: dict[str, Any] = next((tool["function"] for tool in tools or () if tool["function"].get("name") == name), {})
    return dict(((tool.get("parameters") or {}).get("properties") or {}).get(argument) or {})


def _typed(value: Any, schema: dict[str, Any]) -> Any:
    """Parse an argument's text as JSON or as a Python literal, unless the schema says that it is a string."""
    if isinstance(value, str) and "string" not in str(schema.get("type") or schema.get("anyOf")):
        with contextlib.suppress(*_UNREADABLE):
            return json.loads(value)
        with contextlib.suppress(*_UNREADABLE):  # Some templates write values as Python does.
            return json.loads(json.dumps(ast.literal_eval(value)))
    return value
