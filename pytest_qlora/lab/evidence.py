"""The jobs that several subjects share, and their evidence: the machine, the base, training and planted adapters."""

from pathlib import Path
from typing import Any, Literal, Self

from pytest_qlora.core.defaults import DeviceKind
from pytest_qlora.core.frozen import Frozen
from pytest_qlora.core.integrity import Pinned, Place, current_digest, differing
from pytest_qlora.core.rows import Row
from pytest_qlora.lab.exchange import read_entry
from pytest_qlora.lab.jobs import FolderJob, Job, ModelSpec, PinnedRows, TrainerSpec


class Machine(Frozen):
    """The device that workers run on: one GPU, or else the CPU with the host's memory."""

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
    """Empty if the base's weights were only on a server."""


class Mode(Frozen):
    """The chat template's settings for every row that does not give its own."""

    chat_template_kwargs: dict[str, Any]
    given_by: Literal["recipe", "rows", "prefix"]
    """"prefix" means that no settings were given, and that with these the served prompt is a prefix of the rows."""


class Layout(Frozen):
    """How the tensors in an adapter's file compare with the tensors that PEFT builds from the adapter's config."""

    architecture: str
    expected: int
    missing: list[str]
    unexpected: list[str]
    misshapen: dict[str, tuple[list[int], list[int]]]
    """By tensor name, the shape in the file and the expected shape."""
    unmatched: dict[str, list[str]]
    """By key of the adapter's config, the entries that match nothing in the base."""
    idle_alternatives: list[str]
    """The alternatives in a regular expression of `target_modules` that occur in no adapted module's name."""
    layers: int
    adapted_layers: int
    base_rows: int
    saved_rows: int
    """The number of rows in the embedding matrices that the adapter saves, or 0 if it saves none."""
    trains_embeddings: bool


class MachineJob(Job[Machine]):
    runs = "pytest_qlora.lab.worker.describe:machine"
    evidence = Machine
    uses_device = False


class Problems(Frozen):
    problems: list[str]


class LibraryTablesJob(Job[Problems]):
    """Validate `[quantization]`, `[lora]` and `[training]` against the libraries' own config classes."""

    runs = "pytest_qlora.lab.worker.describe:library_problems"
    evidence = Problems
    uses_device = False

    tables: dict[str, dict[str, Any]]
    dpo: bool = False
    """Whether `[training]` is passed to DPOConfig instead of SFTConfig."""


class Targets(Frozen):
    modules: list[list[str]]


class TargetsJob(Job[Targets]):
    """Find the modules and parameters that each of several LoRA configs adapts."""

    runs = "pytest_qlora.lab.worker.describe:targets"
    evidence = Targets
    beside_engine = True
    uses_device = False

    model: ModelSpec
    configs: list[dict[str, Any]]


PROVENANCE = ".qlora-provenance"


class Provenance(Frozen):
    """The inputs of a training that the candidate's folder name does not cover.

    It is stored in the candidate's folder and in each checkpoint.
    """

    files_read: dict[str, str]
    plain_rows: str

    @classmethod
    def of(cls, folder: Path) -> Self | None:
        """Read the folder's provenance. Return None if it is damaged or absent; versions before 0.5 wrote none."""
        return read_entry(folder / PROVENANCE, cls)

    def outdated_by(self, job: "TrainJob") -> dict[str, str | None]:
        """Return the current digest of each input that has changed since the training, by the input's name."""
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
    """The base's Hub id and commit, to be written into the adapter's config."""
    checkpoints: Place | None = None
    """The folder that an interrupted training resumes from. Only the candidate's training has one."""
    plain_rows: str = ""
    """A digest of which rows are trained as plain text, without role names or a chat template."""


class Planted(Frozen):
    tensors: int


class Padding(Frozen):
    """The higher rank that an adapter is padded to with zeros, and the base that the adapter is for."""

    model: ModelSpec
    rank: int


class PlantJob(FolderJob[Planted]):
    """Write a copy of an adapter with a planted fault. `change` names one of the changes in `worker/plant.py`."""

    runs = "pytest_qlora.lab.worker.plant:plant"
    evidence = Planted
    uses_device = False
    beside_engine = True

    adapter: Pinned
    change: str
    padding: Padding | None = None


class Chosen(Frozen):
    mode: Mode | None
    """None if the chat template has only one mode."""


class ModeJob(Job[Chosen]):
    """Find the mode of the chat template that these rows are written in."""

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
    """None means the class that the base's config names."""


class ClassJob(Job[FittingClass]):
    """Find which transformers class of a multimodal base an adapter's keys fit."""

    runs = "pytest_qlora.lab.worker.layout:fitting_class"
    evidence = FittingClass
    beside_engine = True
    uses_device = False

    model: ModelSpec
    adapter: Pinned
