"""One row of training data or of a cohort, whatever format it came in."""

import functools
import json
import math
import random
import re
import unicodedata
from collections.abc import Sequence
from contextlib import suppress
from typing import Any, Self, TypeVar

from pydantic import Field

from pytest_qlora.core.frozen import Frozen, sparse
from pytest_qlora.core.reply import ToolCall, with_calls, without_thought

Message = dict[str, Any]
T = TypeVar("T")


def normalized(text: str) -> str:
    """Without differences of letter case, spacing or Unicode form."""
    return " ".join(unicodedata.normalize("NFKC", text).replace("\ufeff", "").replace("\u200b", "").casefold().split())


@functools.lru_cache(maxsize=1024)
def key_of(name: str) -> str:
    """A column's name without the differences that typing makes. Every look-up of a column goes through this."""
    return normalized(name.replace("-", " ")).replace(" ", "_")


def cell_key(value: object) -> str:
    """The same for a value that names a group or a kind of row: 1, 1.0 and "1" are one, as are true and "TRUE"."""
    if is_absent(value):
        return ""
    text = normalized(value if isinstance(value, str) else json.dumps(value, ensure_ascii=False, default=str))
    return re.sub(r"^(-?\d+)\.0$", r"\1", text)


def evenly(items: Sequence[T], most: int) -> list[T]:
    """Up to `most`, at even steps."""
    most = min(most, len(items))
    return [items[step * len(items) // most] for step in range(most)]


def is_absent(value: Any) -> bool:
    """pandas writes a missing value as NaN."""
    return value is None or (isinstance(value, float) and math.isnan(value))


def _calls_of(turn: Message) -> list[ToolCall]:
    return [ToolCall(**call["function"]) for call in turn.get("tool_calls") or ()]


def spoken(turn: Message) -> str:
    """A turn's content, followed by each of its tool calls as JSON."""
    return with_calls(str(turn["content"]), _calls_of(turn))


class Row(Frozen):
    messages: list[Message]
    """The conversation, each turn with a `role` and a string `content`, and perhaps `tool_calls`."""
    plain: bool = False
    """It came as bare strings, which a base without a chat template reads with no role names added."""
    tools: list[dict[str, Any]] | None = None
    """The schemas of the tools that the conversation may call."""
    chat_template_kwargs: dict[str, Any] = sparse({})
    columns: dict[str, Any] = Field(default_factory=dict)
    """The row as the file has it, for users' scorers."""
    line: int = 0

    def asked_with(self, kwargs: dict[str, Any]) -> Self:
        """With these chat_template_kwargs, wherever it has none of its own."""
        return self.model_copy(update={"chat_template_kwargs": kwargs | self.chat_template_kwargs}) if kwargs else self

    @property
    def is_text(self) -> bool:
        """Plain text: all of it is trained on, or all of it is the prompt, and no chat template is applied."""
        return self.plain and len(self.messages) == 1 and self.messages[0]["role"] == "assistant"

    @property
    def answered(self) -> bool:
        return self.messages[-1]["role"] == "assistant" and not self.is_text

    @property
    def has_answer(self) -> bool:
        return any(turn["role"] == "assistant" for turn in self.messages)

    @property
    def context(self) -> list[Message]:
        """Every turn before the last answer."""
        return self.messages[:-1] if self.answered else self.messages

    @property
    def prompt(self) -> str:
        """The turn that the last answer replies to."""
        return str(self.context[-1]["content"]) if self.context else ""

    @property
    def reference(self) -> str | None:
        """The last answer, without its reasoning."""
        return without_thought(spoken(self.messages[-1])) if self.answered else None

    @property
    def calls(self) -> list[ToolCall]:
        """Those of the last answer. Rows for a template that has no place for calls hold them in their text."""
        if not self.answered:
            return []
        found = _calls_of(self.messages[-1])
        for text in re.findall(r"<tool_call>(.*?)</tool_call>", self.reference or "", re.DOTALL):
            with suppress(ValueError, TypeError):
                found.append(ToolCall(**{"arguments": {}} | json.loads(text)))
        return found

    def column(self, name: str) -> Any:
        """Its value, however the file spells the name. None if the row has none."""
        found = next((value for key, value in self.columns.items() if key_of(key) == key_of(name)), None)
        return None if is_absent(found) else found

    @property
    def asked(self) -> list[str]:
        """The user's turns. All of a plain text counts as one."""
        return [turn["content"] for turn in self.context if self.is_text or turn["role"] == "user"]

    @property
    def question(self) -> str:
        """What it asks, whatever its letter case, spacing and system prompt. Rows with equal ones are one question."""
        return "\n".join(map(normalized, self.asked))


def sample_of(rows: Sequence[Row], most: int) -> list[Row]:
    """Up to `most` rows in their own order, the same ones every time."""
    return [rows[index] for index in sorted(random.Random(0).sample(range(len(rows)), min(most, len(rows))))]
