"""Jobs that score given answers, and generate nothing."""

from pytest_qlora.core.evidence.cohorts import ForcedRows
from pytest_qlora.core.jobs.job import Job, ModelSpec, Pinned, PinnedRows


class _ScoringJob(Job[ForcedRows]):
    evidence = ForcedRows
    beside_engine = True

    model: ModelSpec
    adapter: Pinned | None
    rows: PinnedRows
    batch_size: int


class ForcedJob(_ScoringJob):
    """The log-likelihood of each row's last answer, or of each of its `choices` in that place."""

    runs = "pytest_qlora.worker.forced:likelihoods"

    choices: list[list[str]] | None = None


class DivergenceJob(_ScoringJob):
    """KL(base || model), along the base's own answers."""

    runs = "pytest_qlora.worker.forced:divergences"

    base: ModelSpec
    answers: list[list[int]]
