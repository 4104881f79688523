"""The evidence of the memory contracts, and the jobs that measure it."""

from typing import Any, Literal

from pytest_qlora.core.frozen import Frozen
from pytest_qlora.core.recipe.shipping import MergeInto
from pytest_qlora.lab.jobs import Job, ModelSpec, PinnedRows, TrainerSpec

Phase = Literal["load", "attach", "forward", "backward", "optimizer", "evaluation", "save", "merge"]

Step = Literal["warm-up", "typical", "worst", "worst-masked"]
"""An optimizer step of the ledger's run.

In `worst` every row is full. `worst-masked` has the same shape but needs an attention mask, which can cost more.
"""
Kind = Literal[
    "packed weights", "scales", "nested scales", "metadata", "unquantized", "buffers", "rounding", "estimate"
]


class Shape(Frozen):
    rows: int
    length: int

    @property
    def tokens(self) -> int:
        return self.rows * self.length

    def __str__(self) -> str:
        return f"{self.rows} x {self.length} tokens"


class PhasePeak(Frozen):
    """The most memory that was in use during one phase of one step."""

    phase: Phase
    step: Step | None = None
    shape: Shape | None = None
    """The batch as the model received it."""
    allocated_bytes: int
    """The most that live tensors held."""
    reserved_bytes: int
    """The most that the allocator held, including cached blocks."""
    outside_bytes: int
    """Memory outside the allocator: CUDA's context, kernels and paged state, or on a CPU, Python and its libraries."""
    host_bytes: int = 0
    """The process's peak in host memory."""

    @property
    def used_bytes(self) -> int:
        return self.reserved_bytes + self.outside_bytes

    def __str__(self) -> str:
        return f"{self.phase} at {self.shape}" if self.shape else self.phase


class OutOfMemory(Frozen):
    during: PhasePeak
    """The phase in which the allocation failed, and the memory that was in use."""
    requested_bytes: int


class Pace(Frozen):
    """The time and tokens of a typical optimizer step after warm-up, and the number of steps in the whole run."""

    step_seconds: float
    step_tokens: int
    total_steps: int | None

    @property
    def tokens_per_second(self) -> float:
        return self.step_tokens / self.step_seconds


class MemoryTrace(Frozen):
    """The ledger: the measured memory of a short training run, phase by phase."""

    source: Literal["measured"] = "measured"
    device: str
    target: str
    capacity_bytes: int
    """The target's usable bytes."""
    worst_shape: Shape
    peaks: list[PhasePeak]
    out_of_memory: OutOfMemory | None = None
    """Set if the run ran out of memory at the target's capacity.

    If the measuring card is larger and the run fits it, `peaks` come from a second run without the cap.
    """
    other_processes_bytes: int = 0
    """The memory that other processes held on the measuring card. It is not counted in `peaks`."""
    pace: Pace | None = None
    evaluation_keeps_logits: bool = False
    predicted: list[PhasePeak] = []
    """The peaks that `qlora plan` predicts for the same steps. They are shown, but never judged."""

    @property
    def peak(self) -> PhasePeak:
        return max(self.peaks, key=lambda peak: (peak.used_bytes, peak.allocated_bytes))

    @property
    def needed_bytes(self) -> int:
        """The bytes used at the peak. For a run that ran out of memory, this is a lower bound."""
        died = self.out_of_memory
        wanted = [died.during.used_bytes + died.requested_bytes] if died else []
        return max([*wanted, *(peak.used_bytes for peak in self.peaks)])


class Holding(Frozen):
    """One row of an inventory: the base's tensors of one kind, dtype and name."""

    kind: Kind
    name: str = ""
    """The name of an unquantized parameter, with `*` in place of the layer number."""
    dtype: str = ""
    elements: int = 0
    size_bytes: int
    role: Literal["embedding", "matrix", "vector"] | None = None


class Inventory(Frozen):
    """What a loaded base holds in memory, and how it is really quantized."""

    device: str
    declared: dict[str, Any]
    """The quantization settings that the recipe asks for, with the library's defaults filled in."""
    live: dict[str, list[Any]]
    """For each quantization setting, the values found on the loaded modules."""
    holdings: list[Holding]
    measured_bytes: int
    """The bytes that loading the base added on the device."""
    quantized_parameters: int
    head_is_quantized: bool = False
    repacked_modules: int = 0
    """The number of 4-bit modules whose weights an evaluation has rewritten into a CPU kernel's layout."""
    workspace_bytes: int | None = None
    """The memory that the largest quantized layer needs at the worst shape, apart from its input and output."""
    upcast_bytes: int | None = None
    """The bytes that the trainer added by casting frozen parameters to a wider dtype. None without a [lora] table."""

    @property
    def bits_per_quantized_parameter(self) -> float:
        kinds = ("packed weights", "scales", "nested scales")
        return 8 * sum(held.size_bytes for held in self.holdings if held.kind in kinds) / self.quantized_parameters


class ShapeCost(Frozen):
    name: str
    shape: Shape
    activation_bytes: int | None
    """How far one forward and backward pass raised allocated memory. None if the pass ran out of memory."""


class Shapes(Frozen):
    """The lengths and padding of one epoch's batches, and the memory that batches of several shapes need."""

    rows: int
    truncated_rows: int
    max_length: int
    buckets: dict[int, int]
    """The number of rows of each length, with lengths rounded up to a power of two."""
    batches: int
    real_tokens: int
    padding_tokens: int
    alignment_tokens: int = 0
    """Padding that the trainer adds unasked, to suit its kernels. It is not counted in `padding_tokens`."""
    grouped_padding_tokens: int
    """The value that `padding_tokens` would have if rows of similar length were batched together."""
    worst_batch: Shape
    worst_batch_index: int
    largest_early_tokens: int
    """The tokens in the largest batch of the first `[probe] steps` steps."""
    costs: list[ShapeCost]
    checkpoints: list[str]
    """The modules with activation checkpointing, which keep their inputs and recompute the rest."""
    checkpoint_bytes_per_token: int
    trainable_state_bytes: int
    """The size of the adapter's weights, their gradients and the optimizer's state."""

    @property
    def padding_ratio(self) -> float:
        return self.padding_tokens / (self.real_tokens + self.padding_tokens)


class Timing(Frozen):
    """The step times of one optimizer, with counters that help to explain slow steps."""

    optimizer: str
    step_seconds: list[float]
    allocator_retries: int = 0
    synchronizations: int = 0
    """How often the optimizer made the host wait for the device, over all steps."""
    stalled_seconds: float = 0
    host_bytes: int = 0
    """How much the process's host memory grew when this optimizer created its state."""
    state_bytes: int = 0
    pageable_bytes: int = 0


class Timings(Frozen):
    """The timings of a paged optimizer and of its twin, which is the same optimizer without paging."""

    paged: Timing
    twin: Timing


class Paging(Timings):
    """The timings of a paged optimizer and its twin, and the peak device memory of a run with each.

    The peaks include the memory outside the allocator, because paged state is kept there.
    """

    paged_device_bytes: int
    twin_device_bytes: int
    twin_fits: bool


class MemoryJob(Job[MemoryTrace]):
    runs = "pytest_qlora.subjects.memory.worker.ledger:measure"
    evidence = MemoryTrace

    model: ModelSpec
    trainer: TrainerSpec
    rows: PinnedRows | None
    """The training rows, which give the lengths of a typical step."""
    validation: PinnedRows | None = None
    """The validation rows. If the trainer has a metrics function, as many rows as these are evaluated."""
    capacity_bytes: int
    stop_after_load: bool = False
    ballast_leaving_bytes: int | None = None


class MergeMemoryJob(Job[MemoryTrace]):
    """Measures the merge of an all-zero adapter of the recipe's shape, so the ledger need not wait for training."""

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
    """If set, this model is loaded instead, and is compared with what `model` declares."""
    unregistered_weights: bool = False
    """If true, the base is given extra tensors that are neither parameters nor buffers."""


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
