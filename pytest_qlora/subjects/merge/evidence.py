"""How a merged model compares with the adapter that was judged."""

from pathlib import Path
from typing import Annotated, Any

from pydantic import PlainSerializer

from pytest_qlora.core.checking import Growing
from pytest_qlora.core.frozen import Frozen, sparse
from pytest_qlora.core.integrity import Pinned
from pytest_qlora.core.recipe import Dtype
from pytest_qlora.core.recipe.shipping import MergeInto
from pytest_qlora.lab.jobs import FolderJob, Job, ModelSpec, PinnedRows
from pytest_qlora.subjects.quality.evidence import CohortScores


class MergedScores(CohortScores):
    """The base beside the merged model, which stands in each pair's `adapter`."""

    judged: list[float]
    """What the unmerged candidate scored, for each pair."""


class Fit(Frozen):
    """A model's logits against the line from a base to that base with the adapter. Distances are RMS, in nats."""

    effect_nats: float
    """From the base to the tuned model."""
    drift_nats: float
    """From the tuned model to this one."""
    kept: float
    """Where this model falls along the line: 0 at the base, 1 at the tuned model."""
    aside_nats: float
    """How far it lies from the line."""
    from_doubled_nats: float
    """From this model to the base with the adapter at twice its scale."""


class Differences(Frozen):
    """Between a merged folder and its base, other than in the values of weights."""

    settings: dict[str, tuple[Any, Any]]
    """By key of the config, the base's value and its own."""
    moved_keys: list[str]
    """Keys that the base's config has and its own has under another name."""
    stale_quantization: bool
    """Its config names a quantization, and no tensor is quantized."""
    missing_parameters: list[str]
    missing_extras: list[str]
    """Modules of the base that transformers does not load, and a server may."""
    resized: list[str]
    unmerged: list[str]
    """Tensors that still have PEFT's names."""
    other_weights: list[str]
    missing_files: list[str]
    unjudged_settings: dict[str, Any]
    """Of its generation config."""
    dropped_settings: list[str]
    """The same of the base's generation config, where its own lacks them."""

    @property
    def loadable(self) -> bool:
        return not (self.stale_quantization or self.missing_parameters or self.resized or self.unmerged)


class Merged(Growing):
    path: Annotated[Path, PlainSerializer(lambda path: path.name)]
    """The merged folder. A receipt gets only its name."""
    into: str | None
    """How it was merged; None for a folder that was given."""
    quantized: bool
    holds_adapter_files: bool
    missing_stop_tokens: list[int]
    """Tokens that ended judged answers, and at which the folder's generation config does not stop."""
    retokenized_rows: int
    """Rows whose prompt its tokenizer and template encode otherwise than the judged ones."""
    positions: int
    finite: bool
    fit: Fit
    on_original_base: bool
    """It stands on the unquantized weights, unlike the judged model, and `fit` is taken on those."""
    noise_nats: float
    """How far the judged model's logits move when only the batch changes."""
    quantization_nats: float
    """How far quantizing moves the base's logits. Zero where nothing is quantized."""
    ways: dict[str, float]
    """The distance in nats from the judged model, by way of merging."""
    cohorts: dict[str, MergedScores]
    """Empty under the controls that are planted in the folder, which are judged on logits alone."""
    differences: Differences | None = sparse(None)
    """Where they keep the folder from loading, nothing above was measured."""


Grid = list[list[float]]
"""For each position, the logits of its watched tokens, less their mean."""


class Saved(Frozen):
    size_bytes: int


class MergeJob(FolderJob[Saved]):
    runs = "pytest_qlora.subjects.merge.worker.merge:merge"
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
    runs = "pytest_qlora.subjects.merge.worker.compare:compare_folder"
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
    runs = "pytest_qlora.subjects.merge.worker.logits:reference"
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
    runs = "pytest_qlora.subjects.merge.worker.logits:logits"
    evidence = Logits
    beside_engine = True

    model: ModelSpec
    rows: PinnedRows
    script: Script
