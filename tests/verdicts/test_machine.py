"""The verdicts on the installation, the quantized base, memory and paging."""

import math

import pytest

from pytest_qlora import GiB, checks
from pytest_qlora.core.evidence.environment import Installation, Stack, Trial
from pytest_qlora.core.evidence.inventory import Holding, Inventory
from pytest_qlora.core.evidence.memory import OutOfMemory
from pytest_qlora.core.evidence.paging import Paging, Timing
from pytest_qlora.core.evidence.plan import Preflight, ShapeBudget
from tests.test_checks import PHASES, WORST, peak, trace
from tests.verdicts.saying import STEP, said

BROKEN = Trial(name="t", error="no kernel")


@pytest.mark.parametrize(
    ("changes", "expected"),
    [
        ({}, ""),
        ({"capability": (6, 0)}, ""),
        ({"capability": (5, 9)}, "capability"),
        ({"capability": (5, 9), "wants_4bit": False}, ""),
        ({"capability": (7, 5), "wants_int8": True, "oldest_capability": (7, 5)}, ""),
        ({"capability": (7, 4), "wants_int8": True}, "capability"),
        ({"capability": (7, 0), "oldest_capability": (7, 5)}, "capability"),
        ({"matmul": BROKEN}, "bitsandbytes"),
        ({"matmul": BROKEN, "wants_4bit": False}, ""),
        ({"attention": BROKEN}, "attention"),
        *(({"locked": {"torch": [version], "absent": ["1"]}}, "") for version in ("2.1", "2.1+cpu")),
        ({"locked": {"torch": ["2.2"]}}, "lock"),
        ({"capability": None}, "~no_cuda"),
        ({"capability": None, "driver": None}, "~no_cuda"),
        ({"capability": None, "driver": None, "wants_gpu": False, "bf16": False}, ""),
        ({"bf16": False, "missing_names": ["peft:_x"]}, "~no_bf16 ~untried_version"),
        ({"hub_kernels": True, "other_processes": {1: GiB}}, "~hub_kernels ~shared_device"),
    ],
    ids=str,
)
def test_installation(changes, expected):
    def made(kind, **fields):
        return kind(**fields | {key: changes[key] for key in changes.keys() & kind.model_fields})

    trials = dict.fromkeys(("matmul", "attention"), Trial(name="t"))
    stack = made(Stack, device="d", cuda="13", capability=(8, 0), bf16=True, sdpa_backends=[], **trials)
    fields = {"driver": "1", "wants_4bit": True, "wants_int8": False, "wants_gpu": True, "hub_kernels": False}
    fields |= {"variables": {}, "other_processes": {}, "installed": {"torch": "2.1+cpu"}, "lock": None, "locked": {}}
    assert said(checks.can_train(made(Installation, stack=stack, **fields))) == expected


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
def test_the_base(changes, upcast_at_most, expected):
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
def test_memory(highest, changes, expected):
    assert said(checks.leaves_reserve(trace(*map(peak, PHASES), highest, **changes), reserve=2 * GiB)) == expected


def test_the_window_needs_bytes_in_each_phase_and_one_step_at_the_worst_shape():
    small = peak("backward", shape=WORST.model_copy(update={"rows": 1}))
    for allocated, expected in ((1, ""), (0, "window")):
        last = peak("save").model_copy(update={"allocated_bytes": allocated})
        assert said(checks.leaves_reserve(trace(small, *map(peak, PHASES[:-1]), last), reserve=0)) == expected
    others = [peak(phase) for phase in PHASES if phase != "backward"]
    assert said(checks.leaves_reserve(trace(small, *others), reserve=0)) == "window"


def test_a_run_that_died_needs_at_least_what_it_had_and_asked_for():
    def needed(phase, measured):
        died = OutOfMemory(during=peak(phase, 20 * GiB), requested_bytes=GiB)
        return checks.leaves_reserve(trace(*map(peak, measured), out_of_memory=died), reserve=0).figures["peak_bytes"]

    assert [needed("forward", ["load"]), needed("merge", PHASES), needed("forward", PHASES)] == [22 * GiB] * 2 + [
        2 * GiB
    ]


@pytest.mark.parametrize(
    ("usable", "typical", "worst", "expected"),
    [
        (90, (1, 1), (50, 30), ""),
        (89, (1, 1), (50, 30), "overage"),
        (89, (50, 30), (1, 1), "overage"),
        (100, (1, 1), (1, 1), "nominal"),
        (99, (0, 1), (1, 1), "shapes"),
        (99, (1, 1), (1, 0), "shapes"),
    ],
)
def test_preflight(usable, typical, worst, expected):
    shapes = {"typical": typical, "worst": worst}
    budgets = [ShapeBudget(name=name, persistent_bytes=held, peak_bytes=most) for name, (held, most) in shapes.items()]
    found = Preflight(target="t", nominal_bytes=100, usable_bytes=usable, budgets=budgets)
    assert said(checks.will_fit(found, reserve=10)) == expected


def test_paging_is_held_against_the_twins_95th_percentile():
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
