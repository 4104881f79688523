"""Replays a trace through the model of CUDA's allocator, to find the peak of each phase."""

from dataclasses import dataclass
from typing import get_args

from pytest_qlora.core.cards import CONTEXT_BYTES, NCCL_BYTES
from pytest_qlora.core.units import MiB
from pytest_qlora.subjects.plan.evidence import PredictedPeak, Tenant, highest_peak
from pytest_qlora.subjects.plan.worker.cuda.allocator import Allocator, Block, Exhausted, round_up
from pytest_qlora.subjects.plan.worker.trace import Paged, PhaseStart, Trace

MANAGED_CHUNK = 128 * MiB
"""The driver reserves managed memory in chunks of this size: 49 MiB of paged state took 128 MiB, and 305 took 384."""


@dataclass
class Allocations:
    """The result of a replay."""

    peaks: list[PredictedPeak]
    """One peak for each time that a phase was entered, in order."""
    refused_bytes: int | None = None
    """The size of the request that ran out of memory, if one did. It was made in the last phase of `peaks`."""


def replay(trace: Trace, *, expandable: bool, cap: int | None = None, chunked: bool = True) -> Allocations:
    """Return the peaks that a trace reaches in the allocator, with or without expandable segments.

    `cap` limits only the allocator, as `torch.cuda.set_per_process_memory_fraction` does. With `chunked=False`, paged
    state is not rounded up to whole chunks, so that it stays proportional to the number of layers.
    """
    allocator = Allocator(cap=cap, expandable=expandable)
    sizes, tenants = trace.sizes, trace.tenants
    context = CONTEXT_BYTES + NCCL_BYTES * (trace.processes > 1)
    blocks: dict[int, Block] = {}
    held: dict[Tenant, int] = dict.fromkeys(get_args(Tenant), 0)
    peaks: list[PredictedPeak] = []
    mark, paged, allocated, reserved, held_at_peak = PhaseStart("load"), 0, 0, 0, dict(held)

    def close_phase() -> None:
        managed = round_up(paged, MANAGED_CHUNK) if chunked else paged
        tenant_bytes = dict(held_at_peak)
        tenant_bytes["fragmentation"], tenant_bytes["context"] = reserved - allocated, context
        tenant_bytes["optimizer"] += managed
        peaks.append(
            PredictedPeak(
                **mark._asdict(),
                allocated_bytes=allocated,
                reserved_bytes=reserved,
                outside_bytes=context + managed,
                tenant_bytes=tenant_bytes,
            )
        )

    for event in trace.events:
        if isinstance(event, int):
            if event < 0:
                block = blocks.pop(~event)
                held[tenants[~event]] -= block.size
                allocator.free(block)
                continue
            try:
                block = blocks[event] = allocator.allocate(sizes[event])
            except Exhausted:
                close_phase()
                return Allocations(peaks, sizes[event])
            held[tenants[event]] += block.size
            if allocator.allocated > allocated:
                allocated, held_at_peak = allocator.allocated, dict(held)
            if allocator.reserved > reserved:
                reserved = allocator.reserved
        elif isinstance(event, PhaseStart):
            close_phase()
            mark, allocated, reserved, held_at_peak = event, allocator.allocated, allocator.reserved, dict(held)
        elif isinstance(event, Paged):
            paged += event.size
        else:
            allocator.empty_cache()
    close_phase()
    return Allocations(peaks)


def by_phase(peaks: list[PredictedPeak]) -> list[PredictedPeak]:
    """Keep one peak, the highest, for each phase of each step. The ledger has the same rows."""
    groups: dict[object, list[PredictedPeak]] = {}
    for peak in peaks:
        groups.setdefault((peak.phase, peak.step), []).append(peak)
    return [highest_peak(group) for group in groups.values()]
