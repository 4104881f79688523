"""A model of torch's CUDA caching allocator (c10/cuda/CUDACachingAllocator.cpp), on one stream and default settings."""

from bisect import bisect_left, insort
from dataclasses import dataclass

from pytest_qlora.core.units import MiB

MIN_BLOCK = 512
SMALL_REQUEST = 1 * MiB
SMALL_SEGMENT = 2 * MiB
LARGE_SEGMENT = 20 * MiB
OWN_SEGMENT_FROM = 10 * MiB
_UNBOUNDED = 1 << 60


class Exhausted(Exception):
    """A request did not fit under the cap, even after every cached segment was released."""


@dataclass(slots=True, eq=False)
class Block:
    """A part of a segment, linked to its neighbours. Only an expandable segment has blocks that are not mapped."""

    address: int
    size: int
    small: bool
    mapped: bool = True
    used: bool = False
    before: "Block | None" = None
    after: "Block | None" = None


class Allocator:
    """Counts allocated and reserved bytes as torch does. Small and large requests use separate pools."""

    def __init__(self, *, cap: int | None = None, expandable: bool = False) -> None:
        self.allocated = self.reserved = 0
        self._cap = cap
        self._expandable = expandable
        self._cached: dict[bool, list[tuple[int, int, Block]]] = {True: [], False: []}
        self._ranges: dict[bool, Block] = {}
        self._next_address = 1 << 60

    def allocate(self, requested: int) -> Block:
        size = round_up(requested, MIN_BLOCK)
        small = size <= SMALL_REQUEST
        block = self._take_cached(size, small) or self._grow(size, small)
        if block is None:
            self.empty_cache()
            block = self._grow(size, small)
        if block is None:
            raise Exhausted
        rest = block.size - size
        if rest >= MIN_BLOCK if small or self._expandable else rest > SMALL_REQUEST:
            self._cache(self._split(block, size))
        block.used = True
        self.allocated += block.size
        return block

    def free(self, block: Block) -> None:
        block.used = False
        self.allocated -= block.size
        self._cache(self._merge(block))

    def empty_cache(self) -> None:
        for pool in self._cached.values():
            for _, _, block in list(pool):
                if self._expandable:
                    self._unmap(block)
                elif block.before is None and block.after is None:
                    self._uncache(block)
                    self.reserved -= block.size

    def _take_cached(self, size: int, small: bool) -> Block | None:
        """Take the smallest cached block that is large enough. A tie goes to the lowest address."""
        pool = self._cached[small]
        at = bisect_left(pool, (size,))
        if at == len(pool):
            return None
        if self._expandable:  # A block that could grow counts as larger than it is.
            while at + 1 < len(pool) and _growable_size(pool[at + 1][2]) < _growable_size(pool[at][2]):
                at += 1
        return pool.pop(at)[2]

    def _grow(self, size: int, small: bool) -> Block | None:
        """Reserve more memory from the driver for a request. Return None if that would exceed the cap."""
        segment = segment_for(size)
        if self._cap is not None and self.reserved + segment > self._cap:
            return None
        if self._expandable:
            return self._map(size, small)
        self.reserved += segment
        # The driver hands out descending addresses, and `_take_cached` breaks ties by address.
        self._next_address -= segment
        return Block(self._next_address, segment, small)

    def _map(self, size: int, small: bool) -> Block:
        """Map pages into the first unused stretch of the expandable segment that is long enough."""
        block = self._ranges.setdefault(small, Block(0, _UNBOUNDED, small, mapped=False))
        while _unused_bytes_from(block) < size:
            assert block.after is not None
            block = block.after
        if block.mapped:
            self._uncache(block)
        while not block.mapped or block.size < size:
            gap = block.after if block.mapped else block
            assert gap is not None
            wanted = round_up(size - block.size if block.mapped else size, SMALL_SEGMENT if small else LARGE_SEGMENT)
            if gap.size > wanted:
                self._split(gap, wanted)
            gap.mapped = True
            self.reserved += gap.size
            if gap is not block:
                self._cache(block)
            block = self._merge(gap)
        return block

    def _unmap(self, block: Block) -> None:
        """Release the whole pages inside an unused block of an expandable segment."""
        page = SMALL_SEGMENT if block.small else LARGE_SEGMENT
        start, end = round_up(block.address, page), (block.address + block.size) // page * page
        if start >= end:
            return
        self._uncache(block)
        if start > block.address:
            head, block = block, self._split(block, start - block.address)
            self._cache(head)
        if block.size > end - start:
            self._cache(self._split(block, end - start))
        block.mapped = False
        self.reserved -= block.size
        self._merge(block)

    def _split(self, block: Block, size: int) -> Block:
        """Cut the block down to `size`, and return the rest."""
        rest = Block(block.address + size, block.size - size, block.small, block.mapped, False, block, block.after)
        if block.after:
            block.after.before = rest
        block.size, block.after = size, rest
        return rest

    def _merge(self, block: Block) -> Block:
        """Join a block with its unused neighbours, and return the joined block."""
        before, after = block.before, block.after
        if after and not after.used and after.mapped == block.mapped:
            self._uncache(after)
            _absorb(block, after)
        if before and not before.used and before.mapped == block.mapped:
            self._uncache(before)
            _absorb(before, block)
            return before
        return block

    def _cache(self, block: Block) -> None:
        insort(self._cached[block.small], (block.size, block.address, block))

    def _uncache(self, block: Block) -> None:
        if block.mapped:
            pool = self._cached[block.small]
            del pool[bisect_left(pool, (block.size, block.address))]


def round_up(size: int, unit: int) -> int:
    return -(-size // unit) * unit


def segment_for(size: int) -> int:
    """Return the bytes requested from the driver when no cached block fits.

    An out-of-memory message names this size.
    """
    if size <= SMALL_REQUEST:
        return SMALL_SEGMENT
    return LARGE_SEGMENT if size < OWN_SEGMENT_FROM else round_up(size, 2 * MiB)


def _absorb(block: Block, after: Block) -> None:
    block.size += after.size
    block.after = after.after
    if after.after:
        after.after.before = block


def _growable_size(block: Block) -> int:
    """Return the block's size plus that of the unmapped addresses directly after it."""
    return block.size + (block.after.size if block.after and not block.after.mapped else 0)


def _unused_bytes_from(block: Block | None) -> int:
    total = 0
    while block and not block.used:
        total, block = total + block.size, block.after
    return total
