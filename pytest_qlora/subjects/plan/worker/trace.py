"""What a traced run allocated and freed, in order."""

from dataclasses import dataclass, field
from typing import Literal, NamedTuple

from pytest_qlora.subjects.memory.evidence import Phase, Shape, Step
from pytest_qlora.subjects.plan.evidence import Tenant


class PhaseStart(NamedTuple):
    """A phase starts."""

    phase: Phase
    step: Step | None = None
    shape: Shape | None = None


class Origin(NamedTuple):
    operation: str
    shape: tuple[int, ...]
    dtype: str


class Paged(NamedTuple):
    """Managed memory, which the allocator never sees."""

    size: int


Event = int | PhaseStart | Paged | Literal["empty-cache"]
"""An integer `n` is the birth of allocation `n`, and `~n` is its death."""


@dataclass
class Trace:
    events: list[Event] = field(default_factory=list)
    sizes: list[int] = field(default_factory=list)
    tenants: list[Tenant] = field(default_factory=list)
    origins: list[Origin] = field(default_factory=list)
    trainable_parameters: int = 0
    processes: int = 1
