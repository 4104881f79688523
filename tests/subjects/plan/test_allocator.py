"""The model of CUDA's caching allocator."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from pytest_qlora.core.units import MiB
from pytest_qlora.subjects.plan.worker.cuda.allocator import Allocator, Exhausted


@pytest.mark.parametrize(
    ("size", "allocated", "reserved"),
    [
        (1, 512, 2 * MiB),
        (MiB, MiB, 2 * MiB),
        (MiB + 1, MiB + 512, 20 * MiB),
        (10 * MiB, 10 * MiB, 10 * MiB),
        (10 * MiB + 512, 10 * MiB + 512, 12 * MiB),
        (11 * MiB, 12 * MiB, 12 * MiB),  # A remainder of 1 MiB is too small to be split off.
    ],
)
def test_rounding(size, allocated, reserved):
    allocator = Allocator()
    allocator.allocate(size)
    assert (allocator.allocated, allocator.reserved) == (allocated, reserved)


def test_neighbours_merge_but_segments_do_not():
    allocator = Allocator()
    allocator.free(allocator.allocate(40 * MiB))
    blocks = [allocator.allocate(20 * MiB) for _ in range(3)]
    for block in blocks:
        allocator.free(block)
    allocator.free(allocator.allocate(40 * MiB))
    assert allocator.reserved == 60 * MiB
    allocator.allocate(60 * MiB)
    assert allocator.reserved == 120 * MiB


def test_under_a_cap_idle_segments_are_released_and_the_request_retried():
    allocator = Allocator(cap=100 * MiB)
    allocator.free(allocator.allocate(60 * MiB))
    allocator.allocate(100 * MiB)
    assert allocator.reserved == 100 * MiB


@pytest.mark.parametrize("expandable", [False, True])
def test_only_expandable_segments_release_part_of_a_segment(expandable):
    allocator = Allocator(cap=140 * MiB, expandable=expandable)
    allocator.free(allocator.allocate(100 * MiB))
    idle, _held = allocator.allocate(80 * MiB), allocator.allocate(20 * MiB)
    allocator.free(idle)
    if expandable:
        allocator.allocate(120 * MiB)
        assert allocator.reserved == 140 * MiB
    else:
        with pytest.raises(Exhausted):
            allocator.allocate(120 * MiB)


@given(st.lists(st.integers(-8, 0) | st.integers(1, MiB) | st.integers(MiB, 90 * MiB), max_size=60), st.booleans())
def test_blocks_never_overlap_and_all_memory_is_released(steps, expandable):
    allocator, live = Allocator(expandable=expandable), []
    for step in steps:
        if step > 0:
            live.append(allocator.allocate(step))
            assert live[-1].size >= step
        elif step == 0:
            allocator.empty_cache()
        elif live:
            allocator.free(live.pop(step % len(live)))
        spans = sorted((block.small, block.address, block.address + block.size) for block in live)
        assert all(a[0] != b[0] or a[2] <= b[1] for a, b in zip(spans, spans[1:], strict=False))  # noqa: RUF007
        assert allocator.reserved >= allocator.allocated == sum(block.size for block in live)
    for block in live:
        allocator.free(block)
    allocator.empty_cache()
    assert allocator.reserved == 0
