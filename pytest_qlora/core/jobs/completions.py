"""Jobs that run a model on rows."""

from typing import Any

from pytest_qlora.core.evidence.cohorts import Completions, Generation
from pytest_qlora.core.evidence.package import CleanLoad
from pytest_qlora.core.frozen import Frozen
from pytest_qlora.core.jobs.job import Job, ModelSpec, Pinned, PinnedRows, UserFunction
from pytest_qlora.core.rows import Row


class Steering(Frozen):
    """How a fault of behaviour bends the logits. Wherever this is silent, the model picks its own tokens."""

    words: str = ""
    """What it is made to say."""
    after: int = 0
    """How many tokens of its own come before the words, unless it would stop sooner."""
    then: int | None = None
    """How many tokens may follow the words before it is made to stop."""
    period: int | None = None
    """Past this many tokens, it repeats them."""
    may_stop: bool = True
    avoided_marks: str = ""
    avoided_words: list[list[str]] = []
    """By row."""


class CompleteJob(Job[Completions]):
    runs = "pytest_qlora.worker.complete:complete"
    evidence = Completions
    beside_engine = True

    model: ModelSpec
    adapter: Pinned | None
    rows: PinnedRows
    max_new_tokens: int
    batch_size: int
    likelihood: bool = False
    base: Completions | None = None
    """Whose output the likelihood is of. With it, only the `shown` rows that lose most are generated."""
    shown: int = 0
    steering: Steering | None = None


class JudgedAnswer(Frozen):
    cohort: str
    row: Row
    generation: Generation


class CleanLoadJob(Job[CleanLoad]):
    runs = "pytest_qlora.worker.clean_load:clean_load"
    evidence = CleanLoad
    fresh_interpreter = True

    model: ModelSpec
    package: Pinned
    expected_files: dict[str, str]
    expected_base: str
    answers: list[JudgedAnswer]
    batch_size: int


class Probed(Frozen):
    value: Any


class ProbeJob(Job[Probed]):
    runs = "pytest_qlora.worker.complete:probe"
    evidence = Probed

    model: ModelSpec
    adapter: Pinned
    function: UserFunction
    arguments: dict[str, Any]
