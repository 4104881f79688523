"""What an out-of-memory message means."""

from collections.abc import Iterator, Sequence

from pytest_qlora.core.evidence.plan import LargeTensor
from pytest_qlora.core.oom import OomMessage, matching
from pytest_qlora.core.units import MiB, format_size

_SHARED_SEGMENTS = {2 * MiB: "up to 1 MiB", 20 * MiB: "1 to 10 MiB"}


def cause_lines(oom: OomMessage) -> Iterator[str]:
    asked = f"torch asked for {format_size(oom.requested_bytes)}"
    if oom.capacity_bytes is None:
        yield f"unknown: {asked}, but the message is cut off before the figures that would say why"
        return
    asked += f" with {format_size(oom.room_bytes)} free"
    if oom.cause == "fragmentation":
        yield f"fragmentation: {asked}, and held {format_size(oom.idle_bytes)} unused, in pieces too small for it"
        yield "  Set PYTORCH_CUDA_ALLOC_CONF=expandable_segments:True, or [target] expandable_segments = true."
    elif oom.cause == "another-process":
        yield f"another process: {asked}, while other processes held {format_size(oom.others_bytes)} of the card"
        yield "  `nvidia-smi` lists them. Stop them, or choose another card with CUDA_VISIBLE_DEVICES."
    else:
        limit = format_size(oom.allowed_bytes if oom.capped and oom.allowed_bytes else oom.capacity_bytes)
        yield f"true shortfall: {asked}, and its tensors held {format_size(oom.allocated_bytes)} of {limit}"
        yield "  The run's peak may lie further on. `qlora plan` gives it, and the changes that would make it fit."
    if oom.capped and oom.allowed_bytes:
        yield f"  The limit was a cap of {format_size(oom.allowed_bytes)} from set_per_process_memory_fraction."


def tensor_lines(tensors: Sequence[LargeTensor], requested: int) -> Iterator[str]:
    if requested in _SHARED_SEGMENTS:
        yield f"That size names no tensor: torch asks for it to hold any of {_SHARED_SEGMENTS[requested]}."
    elif found := matching(tensors, requested):
        yield f"In this recipe, {format_size(requested)} is the size of:"
        yield from (f"  {_describe(tensor)}" for tensor in found)
    else:
        yield f"No tensor of this recipe takes {format_size(requested)}. If the batch had shorter rows, pass --lengths."
        if larger := [t for t in tensors if t.size_bytes > requested and t.phase not in ("load", "attach")]:
            yield f"  The next larger, at {format_size(larger[-1].size_bytes)}, is {_describe(larger[-1])}."


def _describe(tensor: LargeTensor) -> str:
    shape = f" ({' x '.join(map(str, tensor.shape))}, {tensor.dtype})" if tensor.shape else ""
    return f"{tensor.what}{shape}, first made in {tensor.phase}"
