"""The jobs that every subject needs, and what they return: the machine, the base, training and planted adapters."""

from pathlib import Path
from typing import Any, Literal, Self

from pytest_qlora.core.defaults import DeviceKind
from pytest_qlora.core.frozen import Frozen
from pytest_qlora.core.integrity import Pinned, Place, current_digest, differing
from pytest_qlora.core.rows import Row
from pytest_qlora.lab.exchange import read_entry
from pytest_qlora.lab.jobs import FolderJob, Job, ModelSpec, PinnedRows, TrainerSpec


class Machine(Frozen):
    kind: DeviceKind
    name: str
    total_bytes: int
    bf16: bool
    uuid: str | None = None


class TrainingLog(Frozen):
    steps: int
    losses: dict[int, float]
    """The logged training loss, by step."""
    rows: int
    trainable_parameters: int


class BaseIdentity(Frozen):
    model: str
    revision: str | None
    weights_fingerprint: str
    """Empty where the base was only on a server."""


class Mode(Frozen):
    """How the chat template was set, wherever a row does not say."""

    chat_template_kwargs: dict[str, Any]
    given_by: Literal["recipe", "rows", "prefix"]
    """With "prefix" nobody gave any, and these make the served prompt the beginning of the rendered rows."""


class Layout(Frozen):
    """The file's tensors against those that PEFT would build."""

    architecture: str
    expected: int
    missing: list[str]
    unexpected: list[str]
    misshapen: dict[str, tuple[list[int], list[int]]]
    """The shape found, then the one expected."""
    unmatched: dict[str, list[str]]
    """By config key, the entries that select nothing."""
    idle_alternatives: list[str]
    """Names in a regular expression of targets that occur in no adapted module."""
    layers: int
    adapted_layers: int
    base_rows: int
    saved_rows: int
    """Rows of the embedding matrices that the adapter carries; 0 if it has none."""
    trains_embeddings: bool


class MachineJob(Job[Machine]):
    runs = "pytest_qlora.lab.worker.describe:machine"
    evidence = Machine
    uses_device = False


class Problems(Frozen):
    problems: list[str]


class LibraryTablesJob(Job[Problems]):
    runs = "pytest_qlora.lab.worker.describe:library_problems"
    evidence = Problems
    uses_device = False

    tables: dict[str, dict[str, Any]]
    dpo: bool = False
    """Whether `[training]` passes to DPOConfig in place of SFTConfig."""


class Targets(Frozen):
    modules: list[list[str]]


class TargetsJob(Job[Targets]):
    """The modules and parameters that each of several LoRA configs adapts."""

    runs = "pytest_qlora.lab.worker.describe:targets"
    evidence = Targets
    beside_engine = True
    uses_device = False

    model: ModelSpec
    configs: list[dict[str, Any]]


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
    runs = "pytest_qlora.lab.worker.train:train"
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

    runs = "pytest_qlora.lab.worker.plant:plant"
    evidence = Planted
    uses_device = False
    beside_engine = True

    adapter: Pinned
    change: str
    padding: Padding | None = None


class Chosen(Frozen):
    mode: Mode | None
    """None if the template has only one."""


class ModeJob(Job[Chosen]):
    """The mode of the chat template that these rows are written in."""

    runs = "pytest_qlora.lab.worker.describe:choose_mode"
    evidence = Chosen
    beside_engine = True
    uses_device = False

    model: ModelSpec
    adapter: Pinned | None
    chat_template: str
    rows: list[Row]


class FittingClass(Frozen):
    name: str | None
    """None for the checkpoint's own."""


class ClassJob(Job[FittingClass]):
    """The class of a multimodal base that an adapter's keys fit."""

    runs = "pytest_qlora.lab.worker.layout:fitting_class"
    evidence = FittingClass
    beside_engine = True
    uses_device = False

    model: ModelSpec
    adapter: Pinned
