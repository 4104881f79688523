"""Jobs that make an adapter."""

from pytest_qlora.core.evidence.training import TrainingLog
from pytest_qlora.core.frozen import Frozen
from pytest_qlora.core.jobs.job import FolderJob, ModelSpec, Pinned, PinnedRows, Place, TrainerSpec


class TrainJob(FolderJob[TrainingLog]):
    runs = "pytest_qlora.worker.train:train"
    evidence = TrainingLog

    model: ModelSpec
    trainer: TrainerSpec
    rows: PinnedRows
    validation: PinnedRows | None = None
    base_reference: tuple[str, str | None] | None = None
    """The Hub id and commit that the adapter's config is to name."""
    checkpoints: Place | None = None
    """Set for the candidate, which resumes from there after an interruption."""


class Planted(Frozen):
    tensors: int


class Padding(Frozen):
    model: ModelSpec
    rank: int


class PlantJob(FolderJob[Planted]):
    """A copy of an adapter, changed by a function of `worker/plant.py`."""

    runs = "pytest_qlora.worker.plant:plant"
    evidence = Planted
    uses_device = False
    beside_engine = True

    adapter: Pinned
    change: str
    padding: Padding | None = None
