"""The evidence on a training run's health and on resuming it, and the jobs that measure it."""

from typing import Literal

from pytest_qlora.core.frozen import Frozen
from pytest_qlora.lab.jobs import Job, ModelSpec, PinnedRows, TrainerSpec


class LoggedStep(Frozen):
    step: int
    loss: float
    grad_norm: float | None = None
    """The gradient norm before clipping."""
    learning_rate: float | None = None
    seconds: float | None = None
    """The duration of one step. Time spent waiting for a CPU core is left out, if it is known."""
    tokens: int | None = None


class Change(Frozen):
    before: float
    after: float


class RunHistory(Frozen):
    """The record of a training, from a brief run of the recipe or from a trainer's log."""

    origin: Literal["brief run", "trainer_state.json"]
    steps: list[LoggedStep]
    validation_losses: dict[int, float] = {}
    """The validation loss at each step that has one."""
    best_step: int | None = None
    """The step of the checkpoint that the trainer marked as its best."""
    max_grad_norm: float

    # A log does not contain the remaining fields, so only a brief run sets them.
    finite_weights: bool | None = None
    lora_modules: int | None = None
    modules_without_gradient: list[str] = []
    largest_update: float | None = None
    """The largest change of any single weight."""
    first_batch_loss: Change | None = None
    """The first batch's loss before and after training. Unlike logged losses, both are measured on the same rows."""
    accumulated_loss: Change | None = None
    """The loss of one batch alone (`before`), and of that batch accumulated twice (`after`)."""


class ResumedStep(Frozen):
    step: int
    batches: str
    """A digest of the tokens that the step trained on."""
    learning_rate: float
    loss: float


class Resumption(Frozen):
    """A resumed run compared with an uninterrupted run.

    "What was learnt" below is the distance that the uninterrupted run's weights moved from their initial values.
    """

    stopped_at: int
    uninterrupted: list[ResumedStep]
    """The uninterrupted run's steps after the checkpoint."""
    resumed: list[ResumedStep]
    same_start: bool
    """True if two trainers built with the same seed had the same initial adapter."""
    restored_as: str | None = None
    """The adapter's dtype after loading the checkpoint, if that changed it. The comparison uses the original dtype."""
    adapter_error: float
    """The distance between the saved and the restored weights, as a share of what was learnt up to the checkpoint."""
    optimizer_error: float
    """The relative difference in magnitude between the saved and the restored optimizer state."""
    drift: float
    """The distance between the final weights of the two runs, as a share of what was learnt."""
    noise: float
    """The drift between two uninterrupted runs. It is measured only on a GPU, where sums are not repeatable."""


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
