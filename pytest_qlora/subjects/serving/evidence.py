"""An adapter as a server would read it, and what a running server answered."""

from typing import Any

from pytest_qlora.core.frozen import Frozen, sparse
from pytest_qlora.core.recipe.shipping import Server
from pytest_qlora.engine.evidence import ServedReply
from pytest_qlora.subjects.quality.evidence import Answer


class Servable(Frozen):
    server: Server
    version: str
    """The release or commit whose source the rules were taken from."""
    max_lora_rank: int
    enable_embedding_modules: bool
    config: dict[str, Any]
    ranks: dict[str, int]
    """By module, the rank that its tensors have."""
    other_tensors: list[str]
    """Keys that are neither an A nor a B."""
    resized_vocabulary: bool
    tied_embeddings: bool
    classes: tuple[str, str] | None = sparse(None)
    """The class that the adapter's keys fit, and the checkpoint's own, where they differ."""
    architecture: str | None = sparse(None)
    """The class that the base's config names."""
    rules: int = sparse(1)
    """A stored verdict is recomputed under the rules that gave it. 2 knows aLoRA in llama.cpp and transformers."""


class Exchange(Frozen):
    cohort: str
    line: int
    base: Answer
    judged: Answer
    had_room: bool
    """The judged answer stopped before the last token that was allowed."""
    reply: ServedReply
    score: float | None
    """None for a row of a likelihood cohort, and where no answer came."""
    group: str | None = None


class Served(Frozen):
    url: str
    model: str
    concurrency: int
    seconds: float
    """From the first timed request to the last reply, waits before retries included."""
    exchanges: list[Exchange]
    score_ranges: dict[str, tuple[float, float]]
    """For the cohorts that are scored on text."""
