"""Jobs that run a model on rows."""

from typing import Any

from pytest_qlora.core.evidence.cohorts import Completions, Generation
from pytest_qlora.core.evidence.package import CleanLoad
from pytest_qlora.core.frozen import Frozen
from pytest_qlora.core.jobs.job import Job, ModelSpec, Pinned, PinnedRows, UserFunction
from pytest_qlora.core.rows import Row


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


class JudgedBatch(Frozen):
    cohort: str
    rows: list[Row]
    generations: list[Generation]
    max_new_tokens: int


class CleanLoadJob(Job[CleanLoad]):
    runs = "pytest_qlora.worker.clean_load:clean_load"
    evidence = CleanLoad
    fresh_interpreter = True

    model: ModelSpec
    package: Pinned
    expected_files: dict[str, str]
    expected_base: str
    batches: list[JudgedBatch]


class Probed(Frozen):
    value: Any


class ProbeJob(Job[Probed]):
    runs = "pytest_qlora.worker.complete:probe"
    evidence = Probed

    model: ModelSpec
    adapter: Pinned
    function: UserFunction
    arguments: dict[str, Any]
