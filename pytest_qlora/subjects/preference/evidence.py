"""The evidence of which of two answers a judge model or a human reviewer preferred."""

from typing import Annotated, Literal

from pydantic import Field

from pytest_qlora.core.files import json_digest
from pytest_qlora.core.frozen import Frozen

Pick = Literal["first", "tie", "second"]
Rating = Annotated[int, Field(ge=1, le=5)]


class Matchup(Frozen):
    """One prompt, with the base's answer and the adapter's."""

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
    """The answer that the judge chose, or None if no choice could be read from `text`."""


class JudgedMatchup(Matchup):
    """A matchup with the judge's reply for each order of the two answers."""

    base_first: JudgeReply | None = None
    adapter_first: JudgeReply | None = None
    """Both replies are None if the answers are the same. That counts as a tie, and the judge is not asked."""


class Judged(Frozen):
    """The judge model's replies on all the matchups."""

    judge: str
    judge_fingerprint: str | None = None
    """The fingerprint of the judge's weights, or None if the judge ran on a server."""
    matchups: list[JudgedMatchup]
    baseline: Literal["base", "candidate"] | None = None
    """The model that gave each `base_text`. It is None in receipts from before version 0.2.0."""


class SheetItem(Matchup):
    """A matchup that was drawn for review. Reviewers see its answers as A and B."""

    adapter_is_a: bool
    stratum: str
    """How the cohort's scorer judged the adapter's answer: "pass", "fail" or "unscored"."""
    weight: float
    """How many rows of its stratum the item stands for."""

    @property
    def shown(self) -> tuple[str, str]:
        """Answer A and answer B."""
        return (self.adapter_text, self.base_text) if self.adapter_is_a else (self.base_text, self.adapter_text)


class Sheet(Frozen):
    """The items drawn for a review. Reviewers never see which answer is the adapter's, or an item's stratum."""

    adapter_digest: str
    base_fingerprint: str
    criteria: list[str]
    items: list[SheetItem]

    @property
    def id(self) -> str:
        """A digest of the sheet. It begins with a letter, so that a spreadsheet does not read it as a number."""
        return f"s{json_digest(self.model_dump(mode='json'))[:16]}"


class Mark(Frozen):
    """One reviewer's choice and ratings for one item. They refer to answers A and B, not to the models."""

    a_is: Literal["better", "tie", "worse"]
    ratings: dict[str, tuple[Rating, Rating]]
    """The ratings of answer A and of answer B, for each criterion."""
    comment: str = ""


class Marks(Frozen):
    """All of one reviewer's marks."""

    sheet: str
    """The id of the sheet that was filled in."""
    items: dict[int, Mark]
    """The marks by item number, which starts at 1."""


class Reviewed(Frozen):
    """The candidate's review sheet, if one was made, and the marks that have been imported."""

    adapter_digest: str
    base_fingerprint: str
    """With `adapter_digest`, this identifies what is being judged. The sheet must have the same two values."""
    sheet: Sheet | None = None
    sheet_id: str | None = None
    """The sheet's id. It is stored because it cannot be computed from a receipt that withholds the sheet's text."""
    reviewers: dict[str, Marks] = {}
    other_sheets: int = 0
    """How many sheets there are for other adapters, prompts or settings."""
