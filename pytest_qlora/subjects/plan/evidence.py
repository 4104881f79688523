"""The evidence of predicted memory, and the jobs that produce it."""

from collections.abc import Mapping, Sequence
from typing import Any, Literal

from pytest_qlora.core.cards import Architecture
from pytest_qlora.core.frozen import Frozen
from pytest_qlora.lab.jobs import Job, ModelSpec, PinnedRows, TrainerSpec, UserFunction
from pytest_qlora.subjects.memory.evidence import Phase, PhasePeak, Shape

Tenant = Literal[
    "weights", "adapters", "gradients", "optimizer", "activations", "workspace", "fragmentation", "context"
]
"""What a part of the card's memory is used for."""
PERSISTENT: tuple[Tenant, ...] = ("weights", "adapters", "gradients", "optimizer")
"""The tenants that stay in memory from one step to the next."""
Fit = Literal["fits", "tight", "oom"]

TIGHT_BELOW = 0.15
"""A run is "tight" if it leaves less than this share of the card free."""


class PredictedPeak(PhasePeak):
    tenant_bytes: dict[Tenant, int]
    """The bytes of each tenant at the moment when the most was allocated. They add up to `used_bytes`."""


def fit_of(needed: int, capacity: int) -> Fit:
    """Classify a run that needs `needed` bytes on a card with `capacity` usable bytes."""
    return "oom" if needed > capacity else "tight" if capacity - needed < TIGHT_BELOW * capacity else "fits"


def highest_peak(peaks: Sequence[PredictedPeak]) -> PredictedPeak:
    """Combine peaks: take the one that allocated most, with the highest reserved and outside bytes of them all."""
    top = max(peaks, key=lambda peak: peak.allocated_bytes)
    reserved, outside = max(peak.reserved_bytes for peak in peaks), max(peak.outside_bytes for peak in peaks)
    tenants = dict(top.tenant_bytes)
    tenants["fragmentation"] = reserved - top.allocated_bytes
    tenants["optimizer"] += outside - top.outside_bytes  # Only paged state grows outside the allocator.
    return top.model_copy(update={"reserved_bytes": reserved, "outside_bytes": outside, "tenant_bytes": tenants})


class LargeTensor(Frozen):
    """A tensor of more than 1 MiB, which `qlora explain-oom` can name."""

    what: str
    shape: tuple[int, ...]
    dtype: str
    phase: Phase
    """The phase in which the tensor is first made."""
    size_bytes: int
    segment_bytes: int
    """The bytes that the allocator requests from the driver to hold the tensor."""


class Prediction(Frozen):
    """A run's predicted memory, from a trace of every layer."""

    source: Literal["predicted"] = "predicted"
    peaks: list[PredictedPeak]
    """The peak of each phase, on a card with room to spare."""
    squeezed: dict[int, list[PredictedPeak]]
    """The peaks on each capacity where the run fits only because the allocator releases cached blocks and retries."""
    with_expandable_segments_bytes: int | None
    """The peak with expandable segments. It is set only if the run is tight or out of memory without them."""
    worst_shape: Shape
    parameters: int
    trainable_parameters: int
    layers: int
    outer_parameters: int
    """The parameters outside the language model's layers: embeddings, head, and any vision or audio tower."""
    saved_by_layers_bytes: int
    """The activations that the layers keep for the backward pass."""
    cache_bytes_per_token: int | None
    """The size of the 16-bit KV cache for one token, or None if the config does not say."""
    tensors: list[LargeTensor]
    notes: list[str] = []

    def peaks_on(self, capacity: int) -> list[PredictedPeak]:
        return self.squeezed.get(capacity, self.peaks)

    def peak_on(self, capacity: int) -> PredictedPeak:
        return highest_peak(self.peaks_on(capacity))


class Alternative(Frozen):
    """A change to the recipe, and the memory that the run would need with it."""

    what: str
    settings: dict[str, Any]
    """The new values, by `table.key`."""
    needed_bytes: int


class Advice(Frozen):
    """Estimates for variants of a run. They are extrapolated from a few layers, so a prediction is more exact."""

    needed_bytes: dict[Architecture, int]
    changes: list[Alternative] = []
    """Changes that save memory, least harmful first."""
    largest_batch: Alternative | None = None
    longest_rows: Alternative | None = None


class GridPoint(Frozen):
    rows: int
    length: int
    rank: int
    tenant_bytes: dict[Tenant, int]


class Grid(Frozen):
    """Estimates at several micro-batch sizes, lengths and ranks, for the page that `qlora plan --html` writes."""

    points: list[GridPoint]


class ShapeBudget(Frozen):
    """The predicted memory for one shape of batch: "typical", "worst" or "data"."""

    name: str
    shape: Shape | None = None
    persistent_bytes: int
    """Weights, adapters, gradients and optimizer state."""
    peak_bytes: int
    """The temporary memory on top of `persistent_bytes`: activations, workspace and fragmentation."""


class Preflight(Frozen):
    """A recipe's predicted memory, next to the capacity of its target."""

    source: Literal["predicted"] = "predicted"
    target: str
    nominal_bytes: int
    """The size that the card is sold as."""
    usable_bytes: int
    """The bytes left for tensors after the driver and the CUDA context have taken theirs."""
    budgets: list[ShapeBudget]


class PlannedRun(Frozen):
    """A training run on cards of one architecture."""

    model: ModelSpec
    trainer: TrainerSpec
    architecture: Architecture
    expandable_segments: bool
    processes: int = 1
    """The number of DDP processes, each of which has its own card."""

    def on(self, architecture: Architecture) -> "PlannedRun":
        """Return this run on another architecture, using float16 and SDPA if it lacks bfloat16 and FlashAttention."""
        return self.changed(self.substitutes(architecture)).model_copy(update={"architecture": architecture})

    def substitutes(self, architecture: Architecture) -> dict[str, Any]:
        """Return the settings that must change for this run to work on `architecture`."""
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
        """Return a copy with new values in `[base]` or the library tables. `settings` names each as `table.key`."""

        def table(name: str) -> dict[str, Any]:
            return {key.partition(".")[2]: value for key, value in settings.items() if key.startswith(f"{name}.")}

        quantization = (self.model.quantization or {}) | table("quantization")
        model = self.model.model_copy(update=table("base") | {"quantization": quantization or None})
        trainer = self.trainer.model_copy(update={"lora": self.trainer.lora | table("lora")})
        return self.model_copy(update={"model": model, "trainer": trainer.with_training(**table("training"))})


class PredictJob(Job[Prediction]):
    """Traces the same steps that the ledger measures, unless `lengths` or `in_their_order` asks for specific rows."""

    runs = "pytest_qlora.subjects.plan.worker.prediction:predict"
    evidence = Prediction
    uses_device = False

    run: PlannedRun
    capacities: list[int]
    """The usable bytes of the target, followed by those of any other cards to predict for."""
    rows: PinnedRows | None = None
    in_their_order: bool = False
    """Trace the batches of `rows` in the order that the trainer would see them."""
    lengths: list[int] | None = None
    adapter_bytes: int | None = None
    """If set, the recipe's rank is replaced by one at which the adapter takes this many bytes in 16 bits."""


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
    """If false, the search stops at the first change that makes the run fit."""
    other_cards: bool


class GridJob(Job[Grid]):
    runs = "pytest_qlora.subjects.plan.worker.advice:grid"
    evidence = Grid
    uses_device = False

    run: PlannedRun
    predicted: PredictedPeak
