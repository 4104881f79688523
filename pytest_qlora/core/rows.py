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


class Row(Frozen):
    messages: list[Message]
    """The conversation, each turn with a `role` and a string `content`, and perhaps `tool_calls`."""
    plain: bool = False
    """The row came as bare strings, so a base without a chat template reads it with no role names added."""
    tools: list[dict[str, Any]] | None = None
    """The schemas of the tools that the conversation may call."""
    chat_template_kwargs: dict[str, Any] = sparse({})
    columns: dict[str, Any] = Field(default_factory=dict)
    """The row exactly as its file has it, for users' scorers."""
    line: int = 0

    def asked_with(self, kwargs: dict[str, Any]) -> Self:
        """Return the row with these chat_template_kwargs added. The row's own values take precedence."""
        return self.model_copy(update={"chat_template_kwargs": kwargs | self.chat_template_kwargs}) if kwargs else self

    @property
    def is_text(self) -> bool:
        """Whether the row is plain text, which gets no chat template and is used whole, in training or as a prompt."""
        return self.plain and len(self.messages) == 1 and self.messages[0]["role"] == "assistant"

    @property
    def answered(self) -> bool:
        """Whether the row is a conversation that ends with the assistant's turn."""
        return self.messages[-1]["role"] == "assistant" and not self.is_text

    @property
    def has_answer(self) -> bool:
        """Whether any turn is the assistant's."""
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
        """The last answer's tool calls, including any that are written in its text as `<tool_call>` tags."""
        if not self.answered:
            return []
        found = _calls_of(self.messages[-1])
        for text in re.findall(r"<tool_call>(.*?)</tool_call>", self.reference or "", re.DOTALL):
            with suppress(ValueError, TypeError):
                found.append(ToolCall(**{"arguments": {}} | json.loads(text)))
        return found

    def column(self, name: str) -> Any:
        """Return a column's value, however the file spells its name, or None if the row has no such value."""
        found = next((value for key, value in self.columns.items() if key_of(key) == key_of(name)), None)
        return None if is_absent(found) else found

    @property
    def asked(self) -> list[str]:
        """The text of each user turn. A plain-text row counts as one user turn."""
        return [turn["content"] for turn in self.context if self.is_text or turn["role"] == "user"]

    @property
    def question(self) -> str:
        """The user's turns, normalized and without the system prompt. Rows that share this ask the same question."""
        return "\n".join(map(normalized, self.asked))


def sample_of(rows: Sequence[Row], most: int) -> list[Row]:
    """Pick up to `most` rows at random with a fixed seed, and keep them in their original order."""
    return [rows[index] for index in sorted(random.Random(0).sample(range(len(rows)), min(most, len(rows))))]


def evenly(items: Sequence[T], most: int) -> list[T]:
    """Pick up to `most` items, evenly spaced."""
    most = min(most, len(items))
    return [items[step * len(items) // most] for step in range(most)]


def normalized(text: str) -> str:
    """Fold letter case, spacing and Unicode form, so that texts which differ only in those compare equal."""
    return " ".join(unicodedata.normalize("NFKC", text).replace("\ufeff", "").replace("\u200b", "").casefold().split())


@functools.lru_cache(maxsize=1024)
def key_of(name: str) -> str:
    """Normalize a column name's case, spaces and hyphens. Every look-up of a column goes through this."""
    return normalized(name.replace("-", " ")).replace(" ", "_")


def cell_key(value: object) -> str:
    """Normalize a cell that names a group or a kind of row. 1, 1.0 and "1" become equal, as do true and "TRUE"."""
    if is_absent(value):
        return ""
    text = normalized(value if isinstance(value, str) else json.dumps(value, ensure_ascii=False, default=str))
    return re.sub(r"^(-?\d+)\.0$", r"\1", text)


def is_absent(value: Any) -> bool:
    """Whether a value is missing: None, or the NaN that pandas writes for a missing value."""
    return value is None or (isinstance(value, float) and math.isnan(value))


def spoken(turn: Message) -> str:
    """Return a turn's content, followed by each of its tool calls as JSON."""
    return with_calls(str(turn["content"]), _calls_of(turn))


def _calls_of(turn: Message) -> list[ToolCall]:
    return [ToolCall(**call["function"]) for call in turn.get("tool_calls") or ()]
