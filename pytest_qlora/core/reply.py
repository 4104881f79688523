"""A model's reply to one prompt, in the same form whether it was generated locally or by a server."""

import json
from collections.abc import Iterable
from typing import Any, Literal

from pytest_qlora.core.frozen import Frozen, sparse

USUAL_THOUGHTS = (("<think>", "</think>"), ("[THINK]", "[/THINK]"))
"""The opening and closing tags that mark reasoning in any text. A chat template may add its own."""


class ToolCall(Frozen):
    name: str
    arguments: Any
    """A JSON object, unless the model wrote some other value as the arguments."""

    def __str__(self) -> str:
        return json.dumps({"name": self.name, "arguments": self.arguments}, ensure_ascii=False, default=str)


class Reply(Frozen):
    text: str = ""
    """The answer, without reasoning, tool calls or the template's markup."""
    reasoning: str = sparse("")
    tool_calls: list[ToolCall] = sparse([])
    call_text: str = sparse("")
    """The tool calls as the model wrote them. If `tool_calls` is empty, this text could not be parsed."""
    reasoning_tokens: int = sparse(0)
    """The number of tokens before the answer began."""
    truncated: bool = False
    """The model reached its token budget without stopping."""
    open_thought: bool = sparse(False)
    """The reply stopped, or was cut off, before the closing tag of its reasoning."""
    unfinished: bool = sparse(False)
    """The reply was cut off before it reached an answer, so more tokens could change its score."""

    @property
    def finish_reason(self) -> Literal["stop", "length", "tool_calls"]:
        return "length" if self.truncated else "tool_calls" if self.tool_calls else "stop"

    @property
    def written(self) -> str:
        """The answer, followed by the tool calls in the model's own format."""
        return (self.text or "") + self.call_text

    @property
    def spoken(self) -> str:
        """The answer, followed by each tool call as JSON. All models and references share this form."""
        return with_calls((self.text or "").strip(), self.tool_calls) if self.tool_calls else self.written

    def parts(self) -> dict[str, Any]:
        """Return the fields that `Reply` itself defines, for building one subclass from another."""
        return {name: getattr(self, name) for name in Reply.model_fields}


def with_calls(text: str, calls: Iterable[ToolCall]) -> str:
    """Append each tool call to the text, as a line of JSON."""
    return "\n".join(filter(None, [text, *map(str, calls)]))


def without_thought(text: str) -> str:
    """Strip the reasoning from text that has no chat template, such as a row's answer or a remote judge's reply.

    If the prompt opened the reasoning, the text has only the closing tag, at the start of a line.
    """
    for opener, closer in USUAL_THOUGHTS:
        if text.lstrip().startswith(opener) or f"\n{closer}" in text:
            return text.partition(closer)[2].lstrip()
    return text
