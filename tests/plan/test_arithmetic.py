import pytest

from pytest_qlora import GiB, checks
from pytest_qlora.core import estimates
from pytest_qlora.core.cards import CARDS, find_card
from pytest_qlora.core.evidence.plan import Preflight, ShapeBudget, fit_of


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
    [("Tesla T4", "T4"), ("rtx-4090", "4090"), ("NVIDIA A100-SXM4-40GB", "A100"), ("a100 80gb", "A100-80GB")],
)
def test_card_spellings(spelling, name):
    assert find_card(spelling).name == name


def test_a_card_of_another_size_is_not_taken_for_the_listed_one():
    with pytest.raises(ValueError, match="unknown card"):
        find_card("V100-32GB")


def test_every_card_has_less_than_it_is_sold_by():
    assert all(0.9 * card.nominal_bytes < card.usable_bytes < card.nominal_bytes for card in CARDS)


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
def test_preflight_refuses_kinder_evidence(evidence, code):
    assert [violation.code for violation in checks.will_fit(evidence, reserve=0).violations] == [code]
