"""How a training went, and whether it can be resumed."""

from typing import Literal

from pytest_qlora.core.frozen import Frozen
from pytest_qlora.lab.jobs import Job, ModelSpec, PinnedRows, TrainerSpec


class LoggedStep(Frozen):
    step: int
    loss: float
    grad_norm: float | None = None
    """Before clipping."""
    learning_rate: float | None = None
    seconds: float | None = None
    """For one step, without any time spent waiting for a core where that is known."""
    tokens: int | None = None


class Change(Frozen):
    before: float
    after: float


class RunHistory(Frozen):
    origin: Literal["brief run", "trainer_state.json"]
    steps: list[LoggedStep]
    validation_losses: dict[int, float] = {}
    """By step."""
    best_step: int | None = None
    """The checkpoint that the trainer marked as its best."""
    max_grad_norm: float

    # The rest can only be known of our own run.
    finite_weights: bool | None = None
    lora_modules: int | None = None
    modules_without_gradient: list[str] = []
    largest_update: float | None = None
    """The most that any one weight moved."""
    first_batch_loss: Change | None = None
    """Before the first step and after the last. Unlike the logged losses, the two are of the same rows."""
    accumulated_loss: Change | None = None
    """Of one batch alone, and of that batch accumulated twice."""


class ResumedStep(Frozen):
    step: int
    batches: str
    """A digest of its tokens."""
    learning_rate: float
    loss: float


class Resumption(Frozen):
    stopped_at: int
    uninterrupted: list[ResumedStep]
    """The steps after the checkpoint."""
    resumed: list[ResumedStep]
    same_start: bool
    """Whether two builds with one seed drew the same initial adapter."""
    restored_as: str | None = None
    """The dtype that loading the checkpoint gave the adapter, if it was another. It is put back for the comparison."""
    adapter_error: float
    """From the weights that were saved to those that were restored, as a share of all that had been learnt."""
    optimizer_error: float
    """How far the size of the restored optimizer state is from that of the saved one, as a share of it."""
    drift: float
    """Between the final weights of the two runs, as a share of all that was learnt."""
    noise: float
    """The same between two uninterrupted runs. It is measured on a GPU, whose sums are not repeatable."""


class HealthJob(Job[RunHistory]):
    runs = "pytest_qlora.subjects.training.worker:run_briefly"
    evidence = RunHistory

    model: ModelSpec
    trainer: TrainerSpec
    rows: PinnedRows
    validation: PinnedRows | None = None
    plant: Literal["nan", "dead module", "unscaled loss"] | None = None


class ResumeJob(Job[Resumption]):
    runs = "pytest_qlora.subjects.training.worker:stop_and_resume"
    evidence = Resumption

    model: ModelSpec
    trainer: TrainerSpec
    rows: PinnedRows
    stop_at: int
    plant: Literal["rename keys"] | None = None
