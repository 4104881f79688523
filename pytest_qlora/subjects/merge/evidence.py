"""The evidence on how a merged model compares with the judged candidate, and the jobs that measure it."""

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
    """One cohort's scores for the base and the merged model. Each pair's `adapter` is the merged model's answer."""

    judged: list[float]
    """The unmerged candidate's score on each pair's row."""


class Fit(Frozen):
    """Where a model's logits lie relative to the line from the base's logits to the tuned model's.

    The tuned model is the base with the adapter attached. Distances are root mean squares, in nats.
    """

    effect_nats: float
    """The distance from the base to the tuned model."""
    drift_nats: float
    """The distance from the tuned model to this model."""
    kept: float
    """Where this model falls along the line: 0 at the base, 1 at the tuned model."""
    aside_nats: float
    """The distance from the line to this model."""
    from_doubled_nats: float
    """The distance from this model to the base with the adapter at twice its scale."""


class Differences(Frozen):
    """How a merged folder differs from its base, apart from the values of the weights."""

    settings: dict[str, tuple[Any, Any]]
    """For each config key that differs, the base's value and the merged folder's."""
    moved_keys: list[str]
    """Keys of the base's config that the merged config has under another name."""
    stale_quantization: bool
    """True if the merged config names a quantization although no tensor is quantized."""
    missing_parameters: list[str]
    missing_extras: list[str]
    """Missing modules of the base that transformers does not load but a server may need."""
    resized: list[str]
    """Parameters whose size differs from the base's."""
    unmerged: list[str]
    """Tensors that still have PEFT's names."""
    other_weights: list[str]
    """Further weight files, which a loader other than transformers may pick."""
    missing_files: list[str]
    unjudged_settings: dict[str, Any]
    """Settings in the merged generation config that change answers and were not used when judging."""
    dropped_settings: list[str]
    """Such settings that the base's generation config has and the merged one lacks."""

    @property
    def loadable(self) -> bool:
        return not (self.stale_quantization or self.missing_parameters or self.resized or self.unmerged)


class Merged(Growing):
    """A merged model, reloaded from its folder and compared with the judged candidate."""

    path: Annotated[Path, PlainSerializer(lambda path: path.name)]
    """The merged folder. A receipt stores only its name."""
    into: str | None
    """The recipe's `[merge] into`, or None if the recipe names a folder that is already merged."""
    quantized: bool
    holds_adapter_files: bool
    missing_stop_tokens: list[int]
    """Tokens that ended judged answers, and at which the folder's generation config does not stop."""
    retokenized_rows: int
    """The number of prompts that the merged tokenizer and template encode differently from the judged ones."""
    positions: int
    """The number of answer tokens at which logits were compared."""
    finite: bool
    fit: Fit
    on_original_base: bool
    """True if the merge used the unquantized base, unlike the judged model. `fit` is then measured on that base."""
    noise_nats: float
    """How far the judged model's logits move when only the batch changes."""
    quantization_nats: float
    """How far quantizing moves the base's logits. Zero where nothing is quantized."""
    ways: dict[str, float]
    """The distance in nats from the judged model, for each way of merging."""
    cohorts: dict[str, MergedScores]
    """The scores on each cohort. Empty for the LostTune and AppliedTwice controls, which compare only logits."""
    differences: Differences | None = sparse(None)
    """If these differences keep the folder from loading, none of the fields above was measured."""


Grid = list[list[float]]
"""For each position, the logits of its watched tokens minus their mean."""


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
    """The digests of the base's other files that are copied too. The digest of `model` does not cover them."""


class CompareFolderJob(Job[Differences]):
    runs = "pytest_qlora.subjects.merge.worker.compare:compare_folder"
    evidence = Differences
    beside_engine = True
    uses_device = False

    base: ModelSpec
    merged: ModelSpec


class Script(Frozen):
    """The tokens that every compared model reads, and the tokens whose logits are watched at each answer position."""

    prompts: list[list[int]]
    answers: list[list[int]]
    watched: list[list[int]]


class Reference(Frozen):
    """The logits of the base, the tuned model, the tuned model at twice its scale, and at another batch size."""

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
    """None for the judged model. Its job chooses the watched tokens, and also measures the noise."""


class Logits(Frozen):
    values: Grid
    retokenized_rows: int
    adapter_applied: bool
    """True if transformers found an adapter in the folder and applied it on loading."""


class LogitsJob(Job[Logits]):
    runs = "pytest_qlora.subjects.merge.worker.logits:logits"
    evidence = Logits
    beside_engine = True

    model: ModelSpec
    rows: PinnedRows
    script: Script
