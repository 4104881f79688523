"""Predicted memory."""

from collections.abc import Sequence
from typing import Any, Literal

from pytest_qlora.core.cards import Architecture
from pytest_qlora.core.evidence.memory import Phase, PhasePeak, Shape
from pytest_qlora.core.frozen import Frozen

Tenant = Literal[
    "weights", "adapters", "gradients", "optimizer", "activations", "workspace", "fragmentation", "context"
]
PERSISTENT: tuple[Tenant, ...] = ("weights", "adapters", "gradients", "optimizer")
Fit = Literal["fits", "tight", "oom"]

TIGHT_BELOW = 0.15
"""The share of a card that has to stay spare."""


def fit_of(needed: int, capacity: int) -> Fit:
    return "oom" if needed > capacity else "tight" if capacity - needed < TIGHT_BELOW * capacity else "fits"


class PredictedPeak(PhasePeak):
    tenant_bytes: dict[Tenant, int]
    """At the moment when most was allocated. They add up to `used_bytes`."""


def highest(peaks: Sequence[PredictedPeak]) -> PredictedPeak:
    """The peak that allocated most, beside the most that was ever reserved and held outside."""
    top = max(peaks, key=lambda peak: peak.allocated_bytes)
    reserved, outside = max(peak.reserved_bytes for peak in peaks), max(peak.outside_bytes for peak in peaks)
    tenants = dict(top.tenant_bytes)
    tenants["fragmentation"] = reserved - top.allocated_bytes
    tenants["optimizer"] += outside - top.outside_bytes  # Paged state.
    return top.model_copy(update={"reserved_bytes": reserved, "outside_bytes": outside, "tenant_bytes": tenants})


class LargeTensor(Frozen):
    what: str
    shape: tuple[int, ...]
    dtype: str
    phase: Phase
    """Where it is first made."""
    size_bytes: int
    segment_bytes: int
    """What the allocator asks the driver for."""


class Prediction(Frozen):
    source: Literal["predicted"] = "predicted"
    peaks: list[PredictedPeak]
    """On a card with room to spare."""
    squeezed: dict[int, list[PredictedPeak]]
    """By capacity, where the run survives only because the allocator gives up cached blocks and tries again."""
    with_expandable_segments_bytes: int | None
    """Given where the run does not fit its target without them."""
    worst_shape: Shape
    parameters: int
    trainable_parameters: int
    layers: int
    outer_parameters: int
    """Those outside the language model's layers: its embeddings and head, and any vision or audio tower."""
    saved_by_layers_bytes: int
    """The activations that the layers keep for the backward pass."""
    cache_bytes_per_token: int | None
    """Of keys and values in 16 bits; None where the config does not say."""
    tensors: list[LargeTensor]
    notes: list[str] = []

    def peaks_on(self, capacity: int) -> list[PredictedPeak]:
        return self.squeezed.get(capacity, self.peaks)

    def peak_on(self, capacity: int) -> PredictedPeak:
        return highest(self.peaks_on(capacity))


class Alternative(Frozen):
    what: str
    settings: dict[str, Any]
    """By `table.key`."""
    needed_bytes: int


class Advice(Frozen):
    """Extrapolated from a few layers, and so less exact than a prediction."""

    needed_bytes: dict[Architecture, int]
    changes: list[Alternative] = []
    """Least harmful first."""
    largest_batch: Alternative | None = None
    longest_rows: Alternative | None = None


class GridPoint(Frozen):
    rows: int
    length: int
    rank: int
    tenant_bytes: dict[Tenant, int]


class Grid(Frozen):
    points: list[GridPoint]


class ShapeBudget(Frozen):
    name: str
    shape: Shape | None = None
    persistent_bytes: int
    """Weights, adapters, gradients and optimizer state."""
    peak_bytes: int
    """What comes and goes on top of them: activations, workspace and fragmentation."""


class Preflight(Frozen):
    source: Literal["predicted"] = "predicted"
    target: str
    nominal_bytes: int
    usable_bytes: int
    """What is left for tensors once the driver and the CUDA context have had their share."""
    budgets: list[ShapeBudget]
