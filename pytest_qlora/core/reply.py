"""What a model said to one prompt, whether it ran here or behind a server."""

import json
from collections.abc import Iterable
from typing import Any, Literal

from pytest_qlora.core.frozen import Frozen, sparse

USUAL_THOUGHTS = (("<think>", "</think>"), ("[THINK]", "[/THINK]"))
"""The tags that hold reasoning in any text. A chat template may add its own."""


class ToolCall(Frozen):
    name: str
    arguments: Any
    """An object, unless the model wrote something else there."""

    def __str__(self) -> str:
        return json.dumps({"name": self.name, "arguments": self.arguments}, ensure_ascii=False, default=str)


class Reply(Frozen):
    text: str = ""
    """The answer, without reasoning, tool calls or the template's markup."""
    reasoning: str = sparse("")
    tool_calls: list[ToolCall] = sparse([])
    call_text: str = sparse("")
    """The calls as the model wrote them. With no `tool_calls`, it began a call that cannot be read."""
    reasoning_tokens: int = sparse(0)
    """The tokens before the answer began."""
    truncated: bool = False
    """It reached its budget of tokens without stopping."""
    open_thought: bool = sparse(False)
    """It stopped, or was cut, before it had closed its thought."""
    unfinished: bool = sparse(False)
    """It was cut on its way to an answer, so more tokens could change its score."""

    @property
    def finish_reason(self) -> Literal["stop", "length", "tool_calls"]:
        return "length" if self.truncated else "tool_calls" if self.tool_calls else "stop"

    @property
    def written(self) -> str:
        """All that follows the reasoning, with calls in the model's own format."""
        return (self.text or "") + self.call_text

    @property
    def spoken(self) -> str:
        """The same with each call as JSON, which is one form for all models and for references."""
        return with_calls((self.text or "").strip(), self.tool_calls) if self.tool_calls else self.written

    def parts(self) -> dict[str, Any]:
        """The fields that every kind of reply has, to make one kind from another."""
        return {name: getattr(self, name) for name in Reply.model_fields}


def with_calls(text: str, calls: Iterable[ToolCall]) -> str:
    return "\n".join(filter(None, [text, *map(str, calls)]))


def without_thought(text: str) -> str:
    """For text that comes with no template: a row's answer, or a remote judge's.

    Where the prompt opens the thought, the text has only the closing tag, at the start of a line.
    """
    for opener, closer in USUAL_THOUGHTS:
        if text.lstrip().startswith(opener) or f"\n{closer}" in text:
            return text.partition(closer)[2].lstrip()
    return text
