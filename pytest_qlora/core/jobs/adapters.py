"""Jobs that make an adapter."""

from pathlib import Path
from typing import Self

from pytest_qlora.core.evidence.training import TrainingLog
from pytest_qlora.core.exchange import read_entry
from pytest_qlora.core.frozen import Frozen
from pytest_qlora.core.integrity import current_digest, differing
from pytest_qlora.core.jobs.job import FolderJob, ModelSpec, Pinned, PinnedRows, Place, TrainerSpec

PROVENANCE = ".qlora-provenance"


class Provenance(Frozen):
    """What a candidate was trained from, beyond what its name stands for. It lies in its folder and checkpoints."""

    files_read: dict[str, str]
    plain_rows: str

    @classmethod
    def of(cls, folder: Path) -> Self | None:
        """None if it is damaged, or absent as it is before version 0.5."""
        return read_entry(folder / PROVENANCE, cls)

    def outdated_by(self, job: "TrainJob") -> dict[str, str | None]:
        """The present digests of what is no longer so."""
        root = job.trainer.build.root
        files = {name: current_digest(root / name) for name in differing(root, self.files_read)}
        return files | ({} if self.plain_rows == job.plain_rows else {"the rows' format": job.plain_rows})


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
    plain_rows: str = ""
    """A digest of which rows are read without role names or a template."""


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
