"""Measuring the memory ledger."""

from typing import Any

from pytest_qlora.core.evidence.memory import MemoryTrace
from pytest_qlora.core.jobs.job import Job, ModelSpec, PinnedRows, TrainerSpec
from pytest_qlora.core.recipe.shipping import MergeInto


class MemoryJob(Job[MemoryTrace]):
    runs = "pytest_qlora.worker.memory:measure"
    evidence = MemoryTrace

    model: ModelSpec
    trainer: TrainerSpec
    rows: PinnedRows | None
    """The source of a typical step's lengths."""
    validation: PinnedRows | None = None
    """Evaluated in full where the trainer has a metrics function."""
    capacity_bytes: int
    stop_after_load: bool = False
    ballast_leaving_bytes: int | None = None


class MergeMemoryJob(Job[MemoryTrace]):
    """Merging a blank adapter of the recipe's shape, so that the ledger need not wait for the candidate."""

    runs = "pytest_qlora.worker.memory:measure_merge"
    evidence = MemoryTrace

    model: ModelSpec
    lora: dict[str, Any]
    into: MergeInto
    capacity_bytes: int
