"""Jobs that merge an adapter, and that compare logits before and after."""

from pytest_qlora.core.evidence.merge import Differences
from pytest_qlora.core.frozen import Frozen
from pytest_qlora.core.jobs.job import FolderJob, Job, ModelSpec, Pinned, PinnedRows
from pytest_qlora.core.recipe import Dtype
from pytest_qlora.core.recipe.shipping import MergeInto

Grid = list[list[float]]
"""For each position, the logits of its watched tokens, less their mean."""


class Saved(Frozen):
    size_bytes: int


class MergeJob(FolderJob[Saved]):
    runs = "pytest_qlora.worker.merge:merge"
    evidence = Saved
    beside_engine = True

    model: ModelSpec
    adapter: Pinned
    into: MergeInto
    dtype: Dtype | None
    """None keeps the dtype that the base is stored in."""
    copied: dict[str, str] = {}
    """The digests of the base's other files that go along, which `model` leaves out."""


class CompareFolderJob(Job[Differences]):
    runs = "pytest_qlora.worker.merged_audit:compare_folder"
    evidence = Differences
    beside_engine = True
    uses_device = False

    base: ModelSpec
    merged: ModelSpec


class Script(Frozen):
    """The tokens that every model is made to read, and those whose logits are watched at each answer position."""

    prompts: list[list[int]]
    answers: list[list[int]]
    watched: list[list[int]]


class Reference(Frozen):
    script: Script
    base: Grid
    tuned: Grid
    doubled: Grid
    rebatched: Grid | None


class ReferenceJob(Job[Reference]):
    runs = "pytest_qlora.worker.logits:reference"
    evidence = Reference
    beside_engine = True

    model: ModelSpec
    adapter: Pinned
    rows: PinnedRows
    answers: list[list[int]]
    watched: list[list[int]] | None = None
    """None for the judged model, which chooses them and also measures the noise."""


class Logits(Frozen):
    values: Grid
    retokenized_rows: int
    adapter_applied: bool
    """transformers found an adapter in the folder, and put it on the weights."""


class LogitsJob(Job[Logits]):
    runs = "pytest_qlora.worker.logits:logits"
    evidence = Logits
    beside_engine = True

    model: ModelSpec
    rows: PinnedRows
    script: Script
