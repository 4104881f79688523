"""The memory ledger."""

from typing import Literal

from pytest_qlora.core.frozen import Frozen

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
