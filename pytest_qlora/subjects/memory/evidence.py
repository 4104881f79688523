"""What the memory contracts measure: the ledger, the loaded base, the batches' shapes and paging."""

from typing import Any, Literal

from pytest_qlora.core.frozen import Frozen
from pytest_qlora.core.recipe.shipping import MergeInto
from pytest_qlora.lab.jobs import Job, ModelSpec, PinnedRows, TrainerSpec

Phase = Literal["load", "attach", "forward", "backward", "optimizer", "evaluation", "save", "merge"]

Step = Literal["warm-up", "typical", "worst", "worst-masked"]
"""`worst` fills every row. `worst-masked` is as large but needs an attention mask, which can cost more."""


class Shape(Frozen):
    rows: int
    length: int

    @property
    def tokens(self) -> int:
        return self.rows * self.length

    def __str__(self) -> str:
        return f"{self.rows} x {self.length} tokens"


class PhasePeak(Frozen):
    phase: Phase
    step: Step | None = None
    shape: Shape | None = None
    """The batch as the model received it."""
    allocated_bytes: int
    """Most that live tensors held."""
    reserved_bytes: int
    """Most the allocator held, cached blocks included."""
    outside_bytes: int
    """The CUDA context, kernels and paged state; on a CPU, the interpreter and its libraries."""
    host_bytes: int = 0
    """The process's peak in host memory."""

    @property
    def used_bytes(self) -> int:
        return self.reserved_bytes + self.outside_bytes

    def __str__(self) -> str:
        return f"{self.phase} at {self.shape}" if self.shape else self.phase


class OutOfMemory(Frozen):
    during: PhasePeak
    """What was held when the allocation failed."""
    requested_bytes: int


class Pace(Frozen):
    """A warm, typical optimizer step, and how many the whole run takes."""

    step_seconds: float
    step_tokens: int
    total_steps: int | None

    @property
    def tokens_per_second(self) -> float:
        return self.step_tokens / self.step_seconds


class MemoryTrace(Frozen):
    source: Literal["measured"] = "measured"
    device: str
    target: str
    capacity_bytes: int
    """The target's usable bytes."""
    worst_shape: Shape
    peaks: list[PhasePeak]
    out_of_memory: OutOfMemory | None = None
    """Set if the run died at the target's capacity. Where the card is larger, `peaks` are of a second, uncapped run."""
    other_processes_bytes: int = 0
    """Held by others on the measuring card; not counted in `peaks`."""
    pace: Pace | None = None
    evaluation_keeps_logits: bool = False
    predicted: list[PhasePeak] = []
    """What `qlora plan` says of the same window. It is shown beside the measurement, and never judged."""

    @property
    def peak(self) -> PhasePeak:
        return max(self.peaks, key=lambda peak: (peak.used_bytes, peak.allocated_bytes))

    @property
    def needed_bytes(self) -> int:
        """The peak; for a run that died, the least that it would have been."""
        died = self.out_of_memory
        wanted = [died.during.used_bytes + died.requested_bytes] if died else []
        return max([*wanted, *(peak.used_bytes for peak in self.peaks)])


Kind = Literal[
    "packed weights", "scales", "nested scales", "metadata", "unquantized", "buffers", "rounding", "estimate"
]


class Holding(Frozen):
    kind: Kind
    name: str = ""
    """For unquantized parameters, with `*` for the layer's number."""
    dtype: str = ""
    elements: int = 0
    size_bytes: int
    role: Literal["embedding", "matrix", "vector"] | None = None


class Inventory(Frozen):
    device: str
    declared: dict[str, Any]
    live: dict[str, list[Any]]
    """For each declared setting, the values found on the live modules."""
    holdings: list[Holding]
    measured_bytes: int
    """What the process held on the device after loading."""
    quantized_parameters: int
    head_is_quantized: bool = False
    repacked_modules: int = 0
    """4-bit modules whose weights an evaluation has rewritten into a CPU kernel's layout."""
    workspace_bytes: int | None = None
    """What the largest quantized layer needs beyond its input and output, at the worst shape."""
    upcast_bytes: int | None = None
    """What the trainer added by widening frozen parameters; None if the recipe has no [lora]."""

    @property
    def bits_per_quantized_parameter(self) -> float:
        kinds = ("packed weights", "scales", "nested scales")
        return 8 * sum(held.size_bytes for held in self.holdings if held.kind in kinds) / self.quantized_parameters


class ShapeCost(Frozen):
    name: str
    shape: Shape
    activation_bytes: int | None
    """The peak of a forward and backward pass above what was held before it; None if it ran out of memory."""


class Shapes(Frozen):
    rows: int
    truncated_rows: int
    max_length: int
    buckets: dict[int, int]
    """Rows by the power of two that their length does not exceed."""
    batches: int
    real_tokens: int
    padding_tokens: int
    alignment_tokens: int = 0
    """Padding that the trainer adds of its own accord, for its kernels' sake. Not in `padding_tokens`."""
    grouped_padding_tokens: int
    """What `padding_tokens` would be with batches of similar lengths."""
    worst_batch: Shape
    worst_batch_index: int
    largest_early_tokens: int
    """The largest of the batches that a brief run would meet."""
    costs: list[ShapeCost]
    checkpoints: list[str]
    """The modules whose activations are recomputed, and whose inputs are kept."""
    checkpoint_bytes_per_token: int
    trainable_state_bytes: int
    """Adapter weights, their gradients and the optimizer's state."""

    @property
    def padding_ratio(self) -> float:
        return self.padding_tokens / (self.real_tokens + self.padding_tokens)


class Timing(Frozen):
    optimizer: str
    step_seconds: list[float]
    allocator_retries: int = 0
    synchronizations: int = 0
    """Calls that made the host wait for the device inside the optimizer, over all steps."""
    stalled_seconds: float = 0
    host_bytes: int = 0
    """How much the process grew on the host when this optimizer made its state."""
    state_bytes: int = 0
    pageable_bytes: int = 0


class Timings(Frozen):
    paged: Timing
    twin: Timing


class Paging(Timings):
    paged_device_bytes: int
    twin_device_bytes: int
    """The ledgers' peaks: reserved plus outside the allocator, where paged state lives."""
    twin_fits: bool


class MemoryJob(Job[MemoryTrace]):
    runs = "pytest_qlora.subjects.memory.worker.ledger:measure"
    evidence = MemoryTrace

    model: ModelSpec
    trainer: TrainerSpec
    rows: PinnedRows | None
    """The source of a typical step's lengths."""
    validation: PinnedRows | None = None
    """Evaluated in full where the trainer has a metrics function."""
    capacity_bytes: int
    stop_after_load: bool = False
    ballast_leaving_bytes: int | None = None


class MergeMemoryJob(Job[MemoryTrace]):
    """Merging a blank adapter of the recipe's shape, so that the ledger need not wait for the candidate."""

    runs = "pytest_qlora.subjects.memory.worker.ledger:measure_merge"
    evidence = MemoryTrace

    model: ModelSpec
    lora: dict[str, Any]
    into: MergeInto
    capacity_bytes: int


class InventoryJob(Job[Inventory]):
    runs = "pytest_qlora.subjects.memory.worker.inventory:take_inventory"
    evidence = Inventory

    model: ModelSpec
    trainer: TrainerSpec | None
    loaded_as: ModelSpec | None = None
    """Set to load something other than what `model` declares."""
    unregistered_weights: bool = False
    """Set to make the base hold tensors that are neither parameters nor buffers."""


class ShapesJob(Job[Shapes]):
    runs = "pytest_qlora.subjects.memory.worker.shapes:measure_shapes"
    evidence = Shapes

    model: ModelSpec
    trainer: TrainerSpec
    rows: PinnedRows
    early_steps: int
    pad_short_rows: bool = False


class PagingJob(Job[Timings]):
    runs = "pytest_qlora.subjects.memory.worker.paging:time_optimizers"
    evidence = Timings

    model: ModelSpec
    trainer: TrainerSpec
    rows: PinnedRows | None
    twin: str
    steps: int
    stall: bool = False
