"""Reads torch's CUDA out-of-memory messages and explains them, for `qlora explain-oom`."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Literal

from pytest_qlora.core.errors import BadInput
from pytest_qlora.core.units import GiB, MiB, format_size, parse_size
from pytest_qlora.subjects.plan.evidence import LargeTensor

Cause = Literal["fragmentation", "another-process", "shortfall", "unknown"]

_SIZE = r"(\d{1,20}(?:\.\d{1,20})? ?(?:[KMGT]iB|bytes))"
_LARGEST_CONTEXT = 3 * GiB // 2
"""The most that a process is assumed to hold outside the allocator, when the message does not give that figure."""
_SHARED_SEGMENTS = {2 * MiB: "up to 1 MiB", 20 * MiB: "1 to 10 MiB"}
"""The sizes of the segments that hold many small tensors, each with the tensor sizes that it is used for."""


@dataclass(frozen=True)
class OomMessage:
    """The figures in an out-of-memory message. `capacity_bytes` is None if the message was cut off."""

    requested_bytes: int
    capacity_bytes: int | None = None
    free_bytes: int = 0
    allocated_bytes: int = 0
    idle_bytes: int = 0
    """The bytes that torch had reserved, but that no tensor used."""
    others_bytes: int = 0
    """The bytes that other processes held on the card."""
    allowed_bytes: int | None = None
    """The cap that `set_per_process_memory_fraction` set, if any."""

    @property
    def capped(self) -> bool:
        """Whether the cap left less room than the card had free."""
        return self.allowed_bytes is not None and self.room_bytes < self.free_bytes

    @property
    def room_bytes(self) -> int:
        """The bytes that the allocator could still have got from the driver."""
        if self.allowed_bytes is None:
            return self.free_bytes
        return max(0, min(self.free_bytes, self.allowed_bytes - self.allocated_bytes - self.idle_bytes))

    @property
    def cause(self) -> Cause:
        if self.capacity_bytes is None:
            return "unknown"
        missing = self.requested_bytes - self.room_bytes
        others = 0 if self.capped else self.others_bytes
        # A little unused cache and a desktop's memory are normal. On a full card either would be enough for a small
        # request, so they are blamed only when they are large.
        notable = min(GiB, (self.allowed_bytes or self.capacity_bytes) // 20)
        if others + self.idle_bytes >= missing and max(others, self.idle_bytes) >= notable:
            enough = others >= max(missing, notable)
            return "another-process" if enough or others > self.idle_bytes else "fragmentation"
        return "shortfall"


def read_message(text: str) -> OomMessage:
    """Parse the last out-of-memory message in `text`, which may be a whole log with wrapped lines and colours."""
    text = " ".join(re.sub(r"\x1b\[[0-9;]*m", "", text).split())
    starts = list(re.finditer(f"Tried to allocate (?:more than )?{_SIZE}", text))
    if not starts:
        if re.search("CUDA error: out of memory|CUBLAS_STATUS_ALLOC_FAILED", text):
            raise BadInput(
                "that error comes from the driver and gives no sizes: the card was full before torch could use it, "
                "usually because of another process; `nvidia-smi` lists them"
            )
        raise BadInput('that is not a CUDA out-of-memory message: it has no "Tried to allocate" with a size')
    text = text[starts[-1].start() :]

    def size(*patterns: str) -> int | None:
        found = next((m for pattern in patterns if (m := re.search(pattern.format(_SIZE), text))), None)
        return _parse_bytes(found[1]) if found else None

    requested = _parse_bytes(starts[-1][1])
    capacity = size("total capaci?ty of {}", "{} total capacity")
    free = size("of which {} is free", "{} free")
    allocated = size("{} is allocated by PyTorch", "{} already allocated")
    if capacity is None or free is None or allocated is None:
        return OomMessage(requested)
    reserved = size("{} reserved in total")
    idle = max(0, reserved - allocated) if reserved else size("{} is reserved by PyTorch but", "{} cached") or 0
    own = size("this process has {}")
    # In a container the message lists this process under the host's id, so torch cannot tell which entry is its own.
    if own is None:
        listed = [_parse_bytes(found) for found in re.findall(rf"Process \d+ has {_SIZE}", text)]
        held = allocated + idle
        own = min((n for n in listed if held <= n <= held + _LARGEST_CONTEXT), default=held + _LARGEST_CONTEXT)
    return OomMessage(requested, capacity, free, allocated, idle, max(0, capacity - free - own), size("{} allowed"))


def matching(tensors: Sequence[LargeTensor], requested: int) -> list[LargeTensor]:
    """Return the tensors for which torch would print the `requested` size. torch rounds sizes to two decimals."""
    slack = (GiB if requested > GiB else MiB) * 0.00501
    return [t for t in tensors if min(abs(t.segment_bytes - requested), abs(t.size_bytes - requested)) <= slack]


def cause_lines(oom: OomMessage) -> Iterator[str]:
    """Yield the lines that say why the allocation failed, and what to do about it."""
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
        yield "  The run may need still more later. `qlora plan` predicts its peak, and lists changes that fit."
    if oom.capped and oom.allowed_bytes:
        yield f"  The limit was a cap of {format_size(oom.allowed_bytes)} from set_per_process_memory_fraction."


def tensor_lines(tensors: Sequence[LargeTensor], requested: int) -> Iterator[str]:
    """Yield the lines that name the recipe's tensors of the requested size."""
    if requested in _SHARED_SEGMENTS:
        yield f"That size identifies no tensor: torch requests it for any tensor of {_SHARED_SEGMENTS[requested]}."
    elif found := matching(tensors, requested):
        yield f"In this recipe, {format_size(requested)} is the size of:"
        yield from (f"  {_describe(tensor)}" for tensor in found)
    else:
        yield f"No tensor of this recipe takes {format_size(requested)}. If the batch had shorter rows, pass --lengths."
        if larger := [t for t in tensors if t.size_bytes > requested and t.phase not in ("load", "attach")]:
            yield f"  The next larger tensor, at {format_size(larger[-1].size_bytes)}, is {_describe(larger[-1])}."


def _parse_bytes(text: str) -> int:
    return parse_size(text.replace("bytes", "B"))


def _describe(tensor: LargeTensor) -> str:
    shape = f" ({' x '.join(map(str, tensor.shape))}, {tensor.dtype})" if tensor.shape else ""
    return f"{tensor.what}{shape}, first made in {tensor.phase}"
