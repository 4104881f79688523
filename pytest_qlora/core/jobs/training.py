"""Jobs that examine the data and the trainer."""

from typing import Literal

from pytest_qlora.core.evidence.data import DataAudit, LabelMasks
from pytest_qlora.core.evidence.runs import Resumption, RunHistory
from pytest_qlora.core.jobs.job import Job, ModelSpec, Pinned, PinnedRows, TrainerSpec


class DataAuditJob(Job[DataAudit]):
    runs = "pytest_qlora.worker.data_audit:audit_rows"
    evidence = DataAudit
    uses_device = False

    model: ModelSpec
    trainer: TrainerSpec | None
    name: str
    rows: PinnedRows
    max_length: int | None
    validation: dict[str, PinnedRows]
    cohorts: dict[str, PinnedRows]


class MasksJob(Job[LabelMasks]):
    runs = "pytest_qlora.worker.masks:label_masks"
    evidence = LabelMasks

    model: ModelSpec
    trainer: TrainerSpec
    rows: PinnedRows
    adapter: Pinned | None
    """An adapter from elsewhere, whose own tokenizer and stop tokens are the ones that will serve."""
    plant: Literal["unmask", "mask the stop"] | None = None


class HealthJob(Job[RunHistory]):
    runs = "pytest_qlora.worker.health:run_briefly"
    evidence = RunHistory

    model: ModelSpec
    trainer: TrainerSpec
    rows: PinnedRows
    validation: PinnedRows | None = None
    plant: Literal["nan", "dead module", "unscaled loss"] | None = None


class ResumeJob(Job[Resumption]):
    runs = "pytest_qlora.worker.resume:stop_and_resume"
    evidence = Resumption

    model: ModelSpec
    trainer: TrainerSpec
    rows: PinnedRows
    stop_at: int
    plant: Literal["rename keys"] | None = None
