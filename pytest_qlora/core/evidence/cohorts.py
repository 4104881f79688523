"""What base and adapter answered, and how it scored."""

import math
from statistics import fmean

from pytest_qlora.core.frozen import Frozen


class Generation(Frozen):
    text: str
    tokens: list[int]
    """Including the stop token, if it came."""
    truncated: bool
    """It reached `max_new_tokens` without stopping."""
    finite: bool = True


class Forced(Frozen):
    """A model's view of one given answer."""

    nats: float
    """The answer's log-likelihood, or the KL divergence from the base along it, summed over its tokens."""
    tokens: int


class ForcedRows(Frozen):
    rows: list[list[Forced]]
    """By row, then by answer."""


class Completions(Frozen):
    """One model's work on one set of rows."""

    generations: dict[int, Generation]
    """By row index."""
    batches: list[list[int]]
    """The rows that were generated together. Greedy output varies with the batch, so a rerun needs this."""
    stop_tokens: list[int]
    path: str = "generate"
    log_likelihoods: list[float] | None = None
    """Nats a token for the base's own output, by row."""
    forced: list[list[Forced]] | None = None
    """For the perplexity, multiple_choice and kl scorers."""


class Answer(Frozen):
    score: float
    text: str | None = None
    """None where only a likelihood was measured."""
    truncated: bool = False
    measures: dict[str, float] = {}
    """What the score was made from: `nats` and `tokens`, or the `confidence` in a choice."""
    chosen_text: str | None = None
    """The likeliest of a multiple-choice row's choices."""


class Pair(Frozen):
    line: int
    prompt: str
    reference: str | None = None
    base: Answer
    adapter: Answer
    seen_in_training: bool = False
    slice: str | None = None
    group: str | None = None
    """Rows that share it are not independent. None where the row stands alone."""

    @property
    def delta(self) -> float:
        return self.adapter.score - self.base.score


class Decoding(Frozen):
    path: str
    """The fast path, or plain `generate` with the reason."""
    batch_sizes: list[int]
    """Rows are taken longest prompt first, so the sizes fix the batches."""


class CohortScores(Frozen):
    name: str
    scorer: str
    score_range: tuple[float, float] = (0.0, 1.0)
    pairs: list[Pair]
    max_new_tokens: int
    batch_size: int
    decoding: dict[str, Decoding] = {}
    leakage_checked: bool
    conflicts: list[str] = []
    """Where the judged adapter contradicts the recipe."""
    slice_by: str | None = None

    @property
    def slices(self) -> dict[str, "CohortScores"]:
        """The rows of each value of the `slice_by` column, as cohorts that any check takes."""
        parts: dict[str, list[Pair]] = {}
        for pair in self.pairs:
            if pair.slice is not None:
                parts.setdefault(pair.slice, []).append(pair)
        return {
            value: self.model_copy(update={"name": f"{self.name}[{value}]", "pairs": pairs, "slice_by": None})
            for value, pairs in parts.items()
            if self.slice_by
        }

    @property
    def held_out(self) -> list[Pair]:
        return [pair for pair in self.pairs if not pair.seen_in_training]

    @property
    def base_score(self) -> float:
        return fmean([pair.base.score for pair in self.held_out] or [math.nan])

    @property
    def adapter_score(self) -> float:
        return fmean([pair.adapter.score for pair in self.held_out] or [math.nan])
