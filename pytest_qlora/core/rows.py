"""One row of training data or of a cohort, whatever format it came in."""

import json
import unicodedata
from typing import Any

from pydantic import Field

from pytest_qlora.core.frozen import Frozen

Message = dict[str, Any]


def normalized(text: str) -> str:
    """Without differences of letter case, spacing or Unicode form."""
    return " ".join(unicodedata.normalize("NFKC", text).casefold().split())


def spoken(turn: Message) -> str:
    """A turn's content, followed by each of its tool calls as JSON."""
    if not turn.get("tool_calls"):
        return str(turn["content"])
    calls = [json.dumps(call["function"], ensure_ascii=False) for call in turn["tool_calls"]]
    return "\n".join(filter(None, [turn["content"], *calls]))


class Row(Frozen):
    messages: list[Message]
    """The conversation, each turn with a `role` and a string `content`, and perhaps `tool_calls`."""
    plain: bool = False
    """It came as bare strings, which a base without a chat template reads with no role names added."""
    tools: list[dict[str, Any]] | None = None
    """The schemas of the tools that the conversation may call."""
    columns: dict[str, Any] = Field(default_factory=dict)
    """The row as the file has it, for users' scorers."""
    line: int = 0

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
        """The last answer."""
        return spoken(self.messages[-1]) if self.answered else None

    def questions(self) -> list[str]:
        """What has been asked by each user turn, ignoring case, spacing and the system prompt.

        A cohort row has leaked if its last question is any question of a training row.
        """
        asked = self.messages if self.is_text else [turn for turn in self.context if turn["role"] == "user"]
        normal = [normalized(turn["content"]) for turn in asked]
        return ["\n".join(normal[: end + 1]) for end in range(len(normal))]

    def is_among(self, questions: set[str]) -> bool:
        return not questions.isdisjoint(self.questions()[-1:])
