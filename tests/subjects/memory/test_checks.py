"""The verdicts on the memory ledger, the quantized base, the batches' shapes and paging."""

import math

import pytest

from pytest_qlora import GiB, checks
from pytest_qlora.subjects.memory.evidence import Holding, Inventory, OutOfMemory, Paging, Shape, Shapes, Timing
from tests.support.evidence import PHASES, WORST, peak, trace
from tests.support.verdicts import STEP, codes_or_doubt, said


@pytest.mark.parametrize(("over", "expected"), [(0, []), (1, ["reserve.overage"])])
def test_the_reserve_counts_reserved_and_outside_bytes(over, expected):
    verdict = checks.leaves_reserve(trace(*map(peak, PHASES), peak("backward", 21 * GiB + over)), reserve=2 * GiB)
    assert codes_or_doubt(verdict) == expected
    assert verdict.figures["overage_bytes"] == over
    assert "backward at 4 x 2048 tokens" in verdict.headline


@pytest.mark.parametrize(
    "peaks",
    [[], [peak("load")], [peak(p) for p in PHASES[:-1]], [peak(p, shape=Shape(rows=4, length=2047)) for p in PHASES]],
)
def test_an_incomplete_ledger_is_refused(peaks):
    assert codes_or_doubt(checks.leaves_reserve(trace(*peaks), reserve=0)) == ["reserve.window"]


def test_running_out_of_memory_is_an_overage_even_with_no_reserve():
    died = OutOfMemory(during=peak("forward", 20 * GiB), requested_bytes=GiB)
    assert codes_or_doubt(checks.leaves_reserve(trace(peak("load"), out_of_memory=died), reserve=0)) == [
        "reserve.overage"
    ]


@pytest.mark.parametrize(
    ("changes", "upcast_at_most", "expected"),
    [
        *(({"measured_bytes": size}, None, "") for size in (240, 400)),
        *(({"measured_bytes": size}, None, "unexplained") for size in (1, 239, 401)),
        ({"measured_bytes": 0}, None, "?empty"),
        ({"live": {"bits": [4, 8]}}, None, "not_as_declared"),
        ({"quantized_parameters": 299}, None, "left_unquantized"),
        ({"quantized_parameters": 0}, None, ""),
        ({"head_is_quantized": True, "repacked_modules": 1}, None, "head_quantized repacked"),
        *(({"upcast_bytes": 9}, most, "~fp32_upcast") for most in (None, 9)),
        ({"upcast_bytes": 9}, 8, "fp32_upcast"),
        ({"live": {"bnb_4bit_compute_dtype": ["float32"]}}, None, "~fp32_compute"),
        ({"declared": {"bnb_4bit_quant_type": "fp4"}}, None, "~fp4"),
    ],
    ids=str,
)
def test_codes_of_the_quantized_base(changes, upcast_at_most, expected):
    left = Holding(kind="unquantized", elements=100, size_bytes=200, role="matrix")
    fields = {"device": "cuda", "declared": {"bits": 4}, "live": {"bits": [4]}, "measured_bytes": 300}
    fields |= {
        "holdings": [left, Holding(kind="packed weights", elements=7, size_bytes=100)],
        "quantized_parameters": 300,
    }
    base = Inventory(**fields | changes)
    assert (
        said(checks.explains_its_bytes(base, within=0.25, quantized_share=0.75, upcast_at_most=upcast_at_most))
        == expected
    )


@pytest.mark.parametrize(
    ("highest", "changes", "expected"),
    [
        (peak("evaluation", 22 * GiB), {}, "overage ~fragmentation"),
        (peak("evaluation", 22 * GiB), {"evaluation_keeps_logits": True}, "overage eval_logits ~fragmentation"),
        (peak("backward", 22 * GiB), {"evaluation_keeps_logits": True}, "overage ~fragmentation"),
        (peak("save"), {"other_processes_bytes": GiB}, "~shared_device"),
        (peak("save"), {"out_of_memory": OutOfMemory(during=peak("merge"), requested_bytes=0)}, "overage"),
    ],
)
def test_codes_of_the_ledger(highest, changes, expected):
    assert said(checks.leaves_reserve(trace(*map(peak, PHASES), highest, **changes), reserve=2 * GiB)) == expected


def test_the_window_needs_bytes_in_each_phase_and_one_step_at_the_worst_shape():
    small = peak("backward", shape=WORST.model_copy(update={"rows": 1}))
    for allocated, expected in ((1, ""), (0, "window")):
        last = peak("save").model_copy(update={"allocated_bytes": allocated})
        assert said(checks.leaves_reserve(trace(small, *map(peak, PHASES[:-1]), last), reserve=0)) == expected
    others = [peak(phase) for phase in PHASES if phase != "backward"]
    assert said(checks.leaves_reserve(trace(small, *others), reserve=0)) == "window"


def test_a_run_out_of_memory_needs_at_least_what_it_held_and_requested():
    def needed(phase, measured):
        died = OutOfMemory(during=peak(phase, 20 * GiB), requested_bytes=GiB)
        return checks.leaves_reserve(trace(*map(peak, measured), out_of_memory=died), reserve=0).figures["peak_bytes"]

    assert [needed("forward", ["load"]), needed("merge", PHASES), needed("forward", PHASES)] == [22 * GiB] * 2 + [
        2 * GiB
    ]


def test_paging_is_compared_with_the_twins_95th_percentile():
    paged, twin = (
        Timing(optimizer="paged", step_seconds=[1] * 101),
        Timing(optimizer="twin", step_seconds=[0.5] * 96 + [9] * 5),
    )
    paging = Paging(paged=paged, twin=twin, paged_device_bytes=1, twin_device_bytes=2, twin_fits=False)
    assert said(checks.pages_within_budget(paging, p95_slower_by=0.25)) == "too_slow"


@pytest.mark.parametrize(
    ("paged", "twin_fits", "must_be_needed", "expected"),
    [
        ([0.625] * 100, False, True, ""),
        ([0.625 + STEP] * 100, False, False, "too_slow"),
        ([0.5] * 96 + [9] * 4, False, False, ""),
        ([0.5] * 95 + [9] * 5, False, False, "too_slow"),
        *((steps, False, False, "untimed") for steps in ([1] * 99, [1] * 100 + [0], [1] * 100 + [math.inf])),
        ([0.5] * 100, True, False, "~unneeded"),
        ([0.5] * 100, True, True, "unneeded"),
    ],
)
def test_paging(paged, twin_fits, must_be_needed, expected):
    twin = Timing(optimizer="twin", step_seconds=[0.5] * len(paged))
    sides = {"paged": Timing(optimizer="paged", step_seconds=paged), "twin": twin}
    paging = Paging(**sides, paged_device_bytes=1, twin_device_bytes=2, twin_fits=twin_fits)
    assert said(checks.pages_within_budget(paging, p95_slower_by=0.25, must_be_needed=must_be_needed)) == expected


@pytest.mark.parametrize(
    ("changes", "expected"),
    [
        ({}, ""),
        *(({empty: 0}, "?empty") for empty in ("rows", "real_tokens")),
        ({"padding_tokens": 101}, "padding"),
        ({"truncated_rows": 2}, "truncated"),
        ({"largest_early_tokens": 19}, "~late_long_batch"),
        ({"alignment_tokens": 151}, "~alignment"),
    ],
    ids=str,
)
def test_shapes(changes, expected):
    fields = {"rows": 100, "truncated_rows": 1, "max_length": 9, "buckets": {}, "batches": 9, "real_tokens": 300}
    fields |= {"padding_tokens": 100, "grouped_padding_tokens": 0, "worst_batch": Shape(rows=3, length=10)}
    fields |= {"worst_batch_index": 0, "largest_early_tokens": 20, "costs": [], "checkpoints": []}
    fields |= {"checkpoint_bytes_per_token": 0, "trainable_state_bytes": 0, "alignment_tokens": 150}
    assert (
        said(checks.wastes_little(Shapes(**fields | changes), padding_at_most=0.25, truncated_at_most=0.01)) == expected
    )
