"""Jobs that explain the ledger."""

from pytest_qlora.core.evidence.environment import Stack
from pytest_qlora.core.evidence.inventory import Inventory
from pytest_qlora.core.evidence.paging import Timings
from pytest_qlora.core.evidence.shapes import Shapes
from pytest_qlora.core.jobs.job import Job, ModelSpec, PinnedRows, TrainerSpec


class InventoryJob(Job[Inventory]):
    runs = "pytest_qlora.worker.inventory:take_inventory"
    evidence = Inventory

    model: ModelSpec
    trainer: TrainerSpec | None
    loaded_as: ModelSpec | None = None
    """Set to load something other than what `model` declares."""
    unregistered_weights: bool = False
    """Set to make the base hold tensors that are neither parameters nor buffers."""


class ShapesJob(Job[Shapes]):
    runs = "pytest_qlora.worker.shapes:measure_shapes"
    evidence = Shapes

    model: ModelSpec
    trainer: TrainerSpec
    rows: PinnedRows
    early_steps: int
    pad_short_rows: bool = False


class PagingJob(Job[Timings]):
    runs = "pytest_qlora.worker.paging:time_optimizers"
    evidence = Timings

    model: ModelSpec
    trainer: TrainerSpec
    rows: PinnedRows | None
    twin: str
    steps: int
    stall: bool = False


class StackJob(Job[Stack]):
    runs = "pytest_qlora.worker.stack:try_the_stack"
    evidence = Stack

    dtype: str | None = None
    attention: str | None = None
