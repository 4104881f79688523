"""A paged optimizer beside its non-paged twin."""

from pytest_qlora.core.frozen import Frozen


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
