"""The trace: a record of what a run allocated and freed, in order."""

from dataclasses import dataclass, field
from typing import Literal, NamedTuple

from pytest_qlora.subjects.memory.evidence import Phase, Shape, Step
from pytest_qlora.subjects.plan.evidence import Tenant


class PhaseStart(NamedTuple):
    """The event that marks the start of a phase."""

    phase: Phase
    step: Step | None = None
    shape: Shape | None = None


class Origin(NamedTuple):
    """The operation that made an allocation, with the shape and dtype of its tensor."""

    operation: str
    shape: tuple[int, ...]
    dtype: str


class Paged(NamedTuple):
    """An allocation of CUDA managed memory, which torch's allocator never sees."""

    size: int


Event = int | PhaseStart | Paged | Literal["empty-cache"]
"""An integer `n` means that allocation number `n` is made, and `~n` that it is freed."""


@dataclass
class Trace:
    """The events of one process. `sizes`, `tenants` and `origins` are indexed by allocation number."""

    events: list[Event] = field(default_factory=list)
    sizes: list[int] = field(default_factory=list)
    tenants: list[Tenant] = field(default_factory=list)
    origins: list[Origin] = field(default_factory=list)
    trainable_parameters: int = 0
    processes: int = 1
