"""The parts of planning that need no trace: formulas, card names and the preflight's check."""

import pytest

from pytest_qlora import GiB, checks
from pytest_qlora.core.cards import CARDS, find_card
from pytest_qlora.subjects.plan import estimates
from pytest_qlora.subjects.plan.evidence import Preflight, ShapeBudget, fit_of


def test_zero_stages():
    footprint = estimates.Footprint(weights=18_000, optimizer=24_000, gradients=18_000, activations=4_000)
    assert [estimates.per_gpu(footprint, gpus=4, stage=stage) for stage in range(4)] == [64_000, 46_000, 32_500, 19_000]


def test_full_fine_tuning_takes_18_bytes_a_parameter():
    assert sum(estimates.full_fine_tuning(10**9)) == 18 * 10**9


def test_serving():
    assert estimates.concurrent_requests(int(8.51 * GiB), bytes_per_token=57_344, tokens=8192) == 19
    assert estimates.concurrent_requests(-GiB, bytes_per_token=57_344, tokens=8192) == 0


@pytest.mark.parametrize(("needed", "fit"), [(850, "fits"), (851, "tight"), (1000, "tight"), (1001, "oom")])
def test_verdict_boundaries(needed, fit):
    assert fit_of(needed, 1000) == fit


@pytest.mark.parametrize(
    ("spelling", "name"),
    [
        ("Tesla T4", "T4"),
        ("rtx-4090", "4090"),
        ("NVIDIA A100-SXM4-40GB", "A100"),
        ("a100 80gb", "A100-80GB"),
        ("NVIDIA A100 80GB PCIe", "A100-80GB"),
        ("NVIDIA H100 80GB HBM3", "H100"),
        ("NVIDIA A10G", "A10G"),
        ("a10g 24gb", "A10G"),
        ("RTX 3060 12GB", "3060-12GB"),
        ("NVIDIA GeForce RTX 3060", "3060-12GB"),
        ("3060 8 GB", "3060-8GB"),
        ("rtx4070", "4070"),
        ("4060ti 16g", "4060 Ti-16GB"),
        ("RTX 4060 Ti", "4060 Ti-8GB"),
        ("NVIDIA GeForce RTX 4070 Ti SUPER", "4070 Ti Super"),
        ("NVIDIA GeForce RTX 4090 Laptop GPU", "4090 Laptop"),
        ("NVIDIA RTX 4000 SFF Ada Generation", "4000 Ada"),
        ("NVIDIA RTX PRO 6000 Blackwell Max-Q Workstation Edition", "PRO 6000"),
        ("Quadro RTX 6000", "Quadro 6000"),
        ("12GB", "12GB"),
        ("24 GiB", "24GB"),
        ("2x3090", "2x3090"),
        ("2 x RTX 3090", "2x3090"),
        ("RTX 3090 x2", "2x3090"),
        ("4\u00d724GB", "4x24GB"),
        ("1xL4", "L4"),
    ],
)
def test_card_spellings(spelling, name):
    assert find_card(spelling).name == name


@pytest.mark.parametrize("name", ["V100-32GB", "RTX 4090 48GB", "RTX 4095", "RTX 6000", "RTX 40", "0GB", "0x3090", ""])
def test_an_unknown_card_is_refused_without_suggesting_another(name):
    with pytest.raises(ValueError, match=r"unknown card.*capacity") as refused:
        find_card(name)
    advice = str(refused.value).partition(";")[2]
    assert not any(card.name in advice for card in CARDS)


def test_each_name_means_its_own_card():
    assert [find_card(card.name) for card in CARDS] == list(CARDS)


def test_an_estimated_size_is_under_that_of_each_reported_desktop_card():
    for name in ("3060", "4080", "3090", "4090", "5090", "A6000"):
        card = find_card(name)
        estimate = find_card(f"{card.nominal_bytes // GiB}GB")
        assert (card.estimated, estimate.estimated) == (False, True)
        assert 0.98 * card.usable_bytes < estimate.usable_bytes < card.usable_bytes


def test_sharing_a_model_between_cards():
    run = estimates.TracedPeak(layers=80, in_layers=32_000, outer=4_000, saved=8_000, temporary=3_000)
    assert estimates.layer_split(run, gpus=2) == 22_000 + 500 + 3_000
    assert estimates.fsdp(run, gpus=2) == 18_000 + 4_000 + 800 + 8_000 + 3_000
    assert estimates.layer_split(run, gpus=64) == 2_000 + 500 + 3_000  # The head is not split.


def test_every_cards_usable_size_is_below_its_nominal_size():
    assert all(0.89 * card.nominal_bytes < card.usable_bytes < card.nominal_bytes for card in CARDS)


def budget(persistent, peak, usable, *, nominal=24 * GiB, names=("typical", "worst")):
    sizes = {"typical": GiB, "worst": peak}
    budgets = [ShapeBudget(name=name, persistent_bytes=persistent, peak_bytes=sizes[name]) for name in names]
    return Preflight(target="L4", nominal_bytes=nominal, usable_bytes=usable, budgets=budgets)


@pytest.mark.parametrize(
    ("persistent", "peak", "overage"),
    [(11 * GiB, 5 * GiB, 0), (13 * GiB, 6 * GiB, GiB), (13 * GiB, 5 * GiB, 0), (13 * GiB, 5 * GiB + 1, 1)],
)
def test_preflight_reports_the_overage(persistent, peak, overage):
    verdict = checks.will_fit(budget(persistent, peak, 20 * GiB), reserve=2 * GiB)
    assert bool(verdict) is (overage == 0)
    assert verdict.figures["overage_bytes"] == overage
    assert [violation.code for violation in verdict.violations] == ["preflight.overage"] * (overage > 0)


@pytest.mark.parametrize(
    ("evidence", "code"),
    [
        (budget(GiB, GiB, 24 * GiB), "preflight.nominal"),
        (budget(GiB, GiB, 20 * GiB, names=("typical",)), "preflight.shapes"),
        (budget(GiB, GiB, 20 * GiB, names=()), "preflight.shapes"),
        (budget(GiB, 0, 20 * GiB), "preflight.shapes"),
    ],
)
def test_preflight_refuses_a_nominal_capacity_or_a_missing_shape(evidence, code):
    assert [violation.code for violation in checks.will_fit(evidence, reserve=0).violations] == [code]
