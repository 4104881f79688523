import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import stats as reference

from pytest_qlora.stats import paired_binary_interval
from pytest_qlora.stats.bounded import bounded_mean_interval
from pytest_qlora.stats.paired import Paired


def test_the_published_melded_interval():
    assert paired_binary_interval(1, 13, 30) == pytest.approx((-0.60803, -0.13129), abs=5e-5)


@pytest.mark.parametrize(("margin", "rows"), [(0.10, 36), (0.05, 72), (0.02, 183)])
def test_rows_that_a_margin_needs_with_no_disagreement(margin, rows):
    assert paired_binary_interval(0, 0, rows - 1)[0] < -margin <= paired_binary_interval(0, 0, rows)[0]


@settings(max_examples=15)
@given(st.integers(0, 60), st.integers(0, 60), st.integers(0, 500))
def test_the_melded_interval_holds_the_estimate_and_is_symmetric(wins, losses, ties):
    n = max(1, wins + losses + ties)
    low, high = paired_binary_interval(wins, losses, n)
    assert -1 <= low <= (wins - losses) / n <= high <= 1
    assert paired_binary_interval(losses, wins, n) == pytest.approx((-high, -low))


@pytest.mark.parametrize("arguments", [(0, 0, 0), (-1, 0, 5), (3, 3, 5), (1, 1, 5, 1.0), (float("nan"), 0, 5)])
def test_impossible_counts_are_refused(arguments):
    with pytest.raises(ValueError, match=r"rows|confidence"):
        paired_binary_interval(*arguments)


@pytest.mark.parametrize(("ones", "n"), [(0, 1), (1, 1), (7, 20), (20, 20), (1, 100), (4000, 10_000), (9999, 10_000)])
def test_on_zeros_and_ones_the_bounded_interval_is_clopper_pearson(ones, n):
    expected = reference.binomtest(ones, n).proportion_ci()
    assert bounded_mean_interval([1] * ones + [0] * (n - ones), 0, 1) == pytest.approx(tuple(expected), abs=1e-4)


def test_the_bounded_interval_covers_a_rare_disaster():
    """One row in thirty collapses. A t interval is too kind in over a third of such samples."""
    random, rate, too_kind = np.random.default_rng(0), 1 / 30, 0
    for _ in range(100):
        deltas = np.where(random.random(30) < rate, -0.9, random.normal(0, 0.01, 30))
        too_kind += bounded_mean_interval(deltas, -1, 1)[0] > -0.9 * rate
    assert too_kind <= 2


def test_the_rows_to_decide_do_decide():
    before, after = [1] * 5 + [0] * 95, [0] * 95 + [1] * 5
    rows = Paired(before, after).rows_to_decide(-0.05)
    assert Paired(before, after).interval(copies=rows / 100)[0] >= -0.05
    assert Paired(before, after).interval(copies=0.97 * rows / 100)[0] < -0.05
    assert Paired(before, after).rows_to_decide(0) is None
