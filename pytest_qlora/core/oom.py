"""Reading torch's CUDA out-of-memory messages, in the wordings of torch 1.0 to 2.11."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

from pytest_qlora.core.errors import BadInput
from pytest_qlora.core.evidence.plan import LargeTensor
from pytest_qlora.core.units import GiB, MiB, parse_size

Cause = Literal["fragmentation", "another-process", "shortfall", "unknown"]

_SIZE = r"(\d{1,20}(?:\.\d{1,20})? ?(?:[KMGT]iB|bytes))"
_LARGEST_CONTEXT = 3 * GiB // 2
"""Where a message does not say what this process holds outside the allocator, this much may be its own."""


@dataclass(frozen=True)
class OomMessage:
    requested_bytes: int
    capacity_bytes: int | None = None
    free_bytes: int = 0
    allocated_bytes: int = 0
    idle_bytes: int = 0
    """Reserved by torch, but in no tensor."""
    others_bytes: int = 0
    allowed_bytes: int | None = None
    """A cap from `set_per_process_memory_fraction`."""

    @property
    def capped(self) -> bool:
        return self.allowed_bytes is not None and self.room_bytes < self.free_bytes

    @property
    def room_bytes(self) -> int:
        """What the allocator could still have had from the driver."""
        if self.allowed_bytes is None:
            return self.free_bytes
        return max(0, min(self.free_bytes, self.allowed_bytes - self.allocated_bytes - self.idle_bytes))

    @property
    def cause(self) -> Cause:
        if self.capacity_bytes is None:
            return "unknown"
        missing = self.requested_bytes - self.room_bytes
        others = 0 if self.capped else self.others_bytes
        # Some idle cache and a desktop's share are normal. On a full card they would cover a small request too.
        notable = min(GiB, (self.allowed_bytes or self.capacity_bytes) // 20)
        if others + self.idle_bytes >= missing and max(others, self.idle_bytes) >= notable:
            enough = others >= max(missing, notable)
            return "another-process" if enough or others > self.idle_bytes else "fragmentation"
        return "shortfall"


def read_message(text: str) -> OomMessage:
    """The last message in the text, which may be a whole log, wrapped or coloured."""
    text = " ".join(re.sub(r"\x1b\[[0-9;]*m", "", text).split())
    starts = list(re.finditer(f"Tried to allocate (?:more than )?{_SIZE}", text))
    if not starts:
        if re.search("CUDA error: out of memory|CUBLAS_STATUS_ALLOC_FAILED", text):
            raise BadInput(
                "that error is the driver's and has no figures: the card was full before torch could start on it, "
                "usually because of another process; `nvidia-smi` lists them"
            )
        raise BadInput('that is not a CUDA out-of-memory message: it has no "Tried to allocate" with a size')
    text = text[starts[-1].start() :]

    def size(*patterns: str) -> int | None:
        found = next((m for pattern in patterns if (m := re.search(pattern.format(_SIZE), text))), None)
        return _bytes(found[1]) if found else None

    requested = _bytes(starts[-1][1])
    capacity = size("total capaci?ty of {}", "{} total capacity")
    free = size("of which {} is free", "{} free")
    allocated = size("{} is allocated by PyTorch", "{} already allocated")
    if capacity is None or free is None or allocated is None:
        return OomMessage(requested)
    reserved = size("{} reserved in total")
    idle = max(0, reserved - allocated) if reserved else size("{} is reserved by PyTorch but", "{} cached") or 0
    own = size("this process has {}")
    if own is None:  # In a container this process is listed under an id that torch does not know as its own.
        listed = [_bytes(found) for found in re.findall(rf"Process \d+ has {_SIZE}", text)]
        held = allocated + idle
        own = min((n for n in listed if held <= n <= held + _LARGEST_CONTEXT), default=held + _LARGEST_CONTEXT)
    return OomMessage(requested, capacity, free, allocated, idle, max(0, capacity - free - own), size("{} allowed"))


def _bytes(text: str) -> int:
    return parse_size(text.replace("bytes", "B"))


def matching(tensors: Sequence[LargeTensor], requested: int) -> list[LargeTensor]:
    """The tensors for which torch would print this size, which it rounds to two decimals."""
    slack = (GiB if requested > GiB else MiB) * 0.00501
    return [t for t in tensors if min(abs(t.segment_bytes - requested), abs(t.size_bytes - requested)) <= slack]
