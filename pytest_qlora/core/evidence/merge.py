"""How a merged model compares with the adapter that was judged."""

from pathlib import Path
from typing import Annotated, Any

from pydantic import PlainSerializer

from pytest_qlora.core.evidence.cohorts import CohortScores
from pytest_qlora.core.evidence.growing import Growing
from pytest_qlora.core.frozen import Frozen, sparse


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
