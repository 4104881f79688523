"""The evidence on an adapter as a server would read it, and on what a running server answered."""

from typing import Any

from pytest_qlora.core.frozen import Frozen, sparse
from pytest_qlora.core.recipe.shipping import Server
from pytest_qlora.engine.evidence import ServedReply
from pytest_qlora.subjects.quality.evidence import Answer


class Servable(Frozen):
    """The facts about an adapter and its base that decide whether the recipe's server can load it."""

    server: Server
    version: str
    """The release or commit whose source the rules were taken from."""
    max_lora_rank: int
    enable_embedding_modules: bool
    config: dict[str, Any]
    ranks: dict[str, int]
    """The rank of each module's tensors."""
    other_tensors: list[str]
    """The keys of tensors that are not LoRA A or B matrices."""
    resized_vocabulary: bool
    tied_embeddings: bool
    classes: tuple[str, str] | None = sparse(None)
    """The class that the adapter's keys fit and the base's own class. None if they are the same."""
    architecture: str | None = sparse(None)
    """The class that the base's config names."""
    rules: int = sparse(1)
    """The version of the rules, so that a stored verdict is recomputed under the rules that gave it.

    Version 2 adds aLoRA for llama.cpp and transformers.
    """


class Exchange(Frozen):
    """One row that was sent to the server, with the base's answer, the judged answer and the server's reply."""

    cohort: str
    line: int
    base: Answer
    judged: Answer
    had_room: bool
    """True if the judged answer stopped before the request's token limit."""
    reply: ServedReply
    score: float | None
    """The reply's score. None in a likelihood cohort, or if the server gave no answer."""
    group: str | None = None


class Served(Frozen):
    """What a running server answered, and how long it took."""

    url: str
    model: str
    concurrency: int
    seconds: float
    """The time from the first timed request to the last reply, including waits before retries."""
    exchanges: list[Exchange]
    score_ranges: dict[str, tuple[float, float]]
    """The lowest and highest possible score of each cohort that is scored on text."""
