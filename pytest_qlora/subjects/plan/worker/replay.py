"""A trace, fed to the allocator model."""

from dataclasses import dataclass
from typing import get_args

from pytest_qlora.core.cards import CONTEXT_BYTES, NCCL_BYTES
from pytest_qlora.core.units import MiB
from pytest_qlora.subjects.plan.evidence import PredictedPeak, Tenant, highest
from pytest_qlora.subjects.plan.worker.allocator import Allocator, Block, Exhausted, round_up
from pytest_qlora.subjects.plan.worker.trace import Paged, PhaseStart, Trace

MANAGED_CHUNK = 128 * MiB
"""The driver backs managed memory in chunks: 49 MiB of paged state took 128 MiB, and 305 MiB took 384."""


@dataclass
class Allocations:
    peaks: list[PredictedPeak]
    """One for each phase entered, in order."""
    refused_bytes: int | None = None
    """The request that ran out of memory, in the last of the phases."""


def replay(trace: Trace, *, expandable: bool, cap: int | None = None, chunked: bool = True) -> Allocations:
    """`cap` is on the allocator alone, as `torch.cuda.set_per_process_memory_fraction` would set it.

    Without `chunked`, paged state is not rounded up, so that it stays in proportion to the depth.
    """
    allocator = Allocator(cap=cap, expandable=expandable)
    sizes, tenants = trace.sizes, trace.tenants
    context = CONTEXT_BYTES + NCCL_BYTES * (trace.processes > 1)
    blocks: dict[int, Block] = {}
    held: dict[Tenant, int] = dict.fromkeys(get_args(Tenant), 0)
    peaks: list[PredictedPeak] = []
    mark, paged, most, reserved, at_most = PhaseStart("load"), 0, 0, 0, dict(held)

    def close_phase() -> None:
        managed = round_up(paged, MANAGED_CHUNK) if chunked else paged
        tenant_bytes = dict(at_most)
        tenant_bytes["fragmentation"], tenant_bytes["context"] = reserved - most, context
        tenant_bytes["optimizer"] += managed
        peaks.append(
            PredictedPeak(
                **mark._asdict(),
                allocated_bytes=most,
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
            if allocator.allocated > most:
                most, at_most = allocator.allocated, dict(held)
            if allocator.reserved > reserved:
                reserved = allocator.reserved
        elif isinstance(event, PhaseStart):
            close_phase()
            mark, most, reserved, at_most = event, allocator.allocated, allocator.reserved, dict(held)
        elif isinstance(event, Paged):
            paged += event.size
        else:
            allocator.empty_cache()
    close_phase()
    return Allocations(peaks)


def by_phase(peaks: list[PredictedPeak]) -> list[PredictedPeak]:
    """The highest of each phase of each step, as the measured ledger has them."""
    groups: dict[object, list[PredictedPeak]] = {}
    for peak in peaks:
        groups.setdefault((peak.phase, peak.step), []).append(peak)
    return [highest(group) for group in groups.values()]
