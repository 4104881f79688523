"""Predicted memory."""

from collections.abc import Mapping, Sequence
from typing import Any, Literal

from pytest_qlora.core.cards import Architecture
from pytest_qlora.core.frozen import Frozen
from pytest_qlora.lab.jobs import Job, ModelSpec, PinnedRows, TrainerSpec, UserFunction
from pytest_qlora.subjects.memory.evidence import Phase, PhasePeak, Shape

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


class PlannedRun(Frozen):
    """A training on a kind of card."""

    model: ModelSpec
    trainer: TrainerSpec
    architecture: Architecture
    expandable_segments: bool
    processes: int = 1
    """More than one train together under DDP, each on a card of its own."""

    def on(self, architecture: Architecture) -> "PlannedRun":
        """The same run on other cards, with float16 and SDPA where they have no bfloat16 or FlashAttention."""
        return self.changed(self.substitutes(architecture)).model_copy(update={"architecture": architecture})

    def substitutes(self, architecture: Architecture) -> dict[str, Any]:
        if architecture != "turing":
            return {}
        settings: dict[str, Any] = {"base.dtype": "float16"} if self.model.dtype == "bfloat16" else {}
        if (self.model.quantization or {}).get("bnb_4bit_compute_dtype") == "bfloat16":
            settings["quantization.bnb_4bit_compute_dtype"] = "float16"
        if self.trainer.training["bf16"]:
            settings |= {"training.bf16": False, "training.fp16": True}
        if "flash" in (self.model.attn_implementation or ""):
            settings["base.attn_implementation"] = "sdpa"
        return settings

    def changed(self, settings: Mapping[str, Any]) -> "PlannedRun":
        """With other values in `[base]` and the library tables, each named as `table.key`."""

        def table(name: str) -> dict[str, Any]:
            return {key.partition(".")[2]: value for key, value in settings.items() if key.startswith(f"{name}.")}

        quantization = (self.model.quantization or {}) | table("quantization")
        model = self.model.model_copy(update=table("base") | {"quantization": quantization or None})
        trainer = self.trainer.model_copy(update={"lora": self.trainer.lora | table("lora")})
        return self.model_copy(update={"model": model, "trainer": trainer.with_training(**table("training"))})


class PredictJob(Job[Prediction]):
    """The measured ledger's window, unless `lengths` or `in_their_order` asks for particular rows."""

    runs = "pytest_qlora.subjects.plan.worker.prediction:predict"
    evidence = Prediction
    uses_device = False

    run: PlannedRun
    capacities: list[int]
    """The target's usable bytes, then those of any other cards."""
    rows: PinnedRows | None = None
    in_their_order: bool = False
    lengths: list[int] | None = None
    adapter_bytes: int | None = None
    """Set to replace the recipe's rank by one at which the adapter takes this much in 16 bits."""


class AdviceJob(Job[Advice]):
    runs = "pytest_qlora.subjects.plan.worker.advice:advise"
    evidence = Advice
    uses_device = False

    run: PlannedRun
    predicted: PredictedPeak
    capacity_bytes: int
    fused_trainer: UserFunction
    rows: PinnedRows | None
    every_change: bool
    """Otherwise the search ends at the best next step."""
    other_cards: bool


class GridJob(Job[Grid]):
    runs = "pytest_qlora.subjects.plan.worker.advice:grid"
    evidence = Grid
    uses_device = False

    run: PlannedRun
    predicted: PredictedPeak
