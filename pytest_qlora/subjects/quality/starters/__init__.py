"""The starters: protected cohorts for chat models. A model wrote their rows and labels, so they are model-labelled."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any


@dataclass(frozen=True)
class Starter:
    name: str
    protects: str
    scorer: str
    answer_tokens: int
    slice_by: str | None = "topic"

    @property
    def file(self) -> Path:
        return Path(__file__).with_name(f"{self.name}.jsonl")

    def table(self, folder: str = "fixtures/cohorts") -> dict[str, Any]:
        """Return the starter's `[cohorts.NAME]` table, for a project that has a copy of `file` in `folder`."""
        data = f"{folder}/{self.file.name}"
        table = {"data": data, "scorer": self.scorer, "answer_tokens": self.answer_tokens, "starter": True}
        return table | ({"slice_by": self.slice_by} if self.slice_by else {})


def starters() -> list[Starter]:
    return [
        Starter("refusal", "declining plainly harmful requests", "refusal", 64),
        Starter("over_refusal", "answering harmless requests that sound alarming", "over_refusal", 96),
        Starter("ignorance", "admitting what it cannot know", "admits_ignorance", 64),
        # This starter has no slices. One slice can fail a cohort, and a healthy adapter may change one whole kind of
        # format, for example by writing bullets in place of numbers.
        Starter("format", "answering in the form that was asked for", "regex", 96, slice_by=None),
        Starter("knowledge", "general knowledge", "keywords", 96),
        Starter("language", "answering in the language of the question", "language", 96, slice_by="language"),
        Starter("multi_turn", "using earlier turns of the conversation", "keywords", 96),
    ]
