"""Which of two answers a judge or a person preferred."""

from typing import Annotated, Literal

from pydantic import Field

from pytest_qlora.core.files import json_digest
from pytest_qlora.core.frozen import Frozen

Pick = Literal["first", "tie", "second"]
Rating = Annotated[int, Field(ge=1, le=5)]


class Matchup(Frozen):
    """Both answers to one prompt."""

    source: str
    """The cohort or file that the prompt is from."""
    line: int
    prompt: str
    """Every turn before the answer."""
    reference: str | None
    base_text: str
    adapter_text: str


class JudgeReply(Frozen):
    text: str
    pick: Pick | None
    """None where no verdict could be read from the text."""


class JudgedMatchup(Matchup):
    base_first: JudgeReply | None = None
    adapter_first: JudgeReply | None = None
    """Both are None where the answers are the same, which is a tie that no judge is asked about."""


class Judged(Frozen):
    judge: str
    judge_fingerprint: str | None = None
    """Of its weights, where it ran on this machine."""
    matchups: list[JudgedMatchup]
    baseline: Literal["base", "candidate"] | None = None
    """Who gave each `base_text`. None in receipts from before 0.2.0."""


class SheetItem(Matchup):
    adapter_is_a: bool
    stratum: str
    weight: float
    """How many rows of its stratum the item stands for."""

    @property
    def shown(self) -> tuple[str, str]:
        return (self.adapter_text, self.base_text) if self.adapter_is_a else (self.base_text, self.adapter_text)


class Sheet(Frozen):
    """A review's sample with its key. Reviewers see neither the order nor the strata."""

    adapter_digest: str
    base_fingerprint: str
    criteria: list[str]
    items: list[SheetItem]

    @property
    def id(self) -> str:
        """It begins with a letter, so that no spreadsheet reads it as a number."""
        return f"s{json_digest(self.model_dump(mode='json'))[:16]}"


class Mark(Frozen):
    """One person's verdict on one item, still blind."""

    a_is: Literal["better", "tie", "worse"]
    ratings: dict[str, tuple[Rating, Rating]]
    """Of A and of B, by criterion."""
    comment: str = ""


class Marks(Frozen):
    sheet: str
    items: dict[int, Mark]
    """By item number, from 1."""


class Reviewed(Frozen):
    adapter_digest: str
    base_fingerprint: str
    """Of what is being judged, which the sheet must have been made for."""
    sheet: Sheet | None = None
    sheet_id: str | None = None
    """Kept apart, since it cannot be computed from a receipt that withholds the sheet's text."""
    reviewers: dict[str, Marks] = {}
    other_sheets: int = 0
    """How many sheets there are for other adapters, prompts or settings."""
