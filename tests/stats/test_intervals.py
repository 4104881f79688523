"""The confidence intervals and rounds, against published values and simulations."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import stats as reference

from pytest_qlora.stats import paired_binary_interval
from pytest_qlora.stats.intervals import bounded_mean_interval
from pytest_qlora.stats.paired import Paired, Unpaired
from pytest_qlora.stats.rounds import round_ends, round_error


def test_the_published_melded_interval():
    assert paired_binary_interval(1, 13, 30) == pytest.approx((-0.60803, -0.13129), abs=5e-5)


@pytest.mark.parametrize(("margin", "rows"), [(0.10, 36), (0.05, 72), (0.02, 183)])
def test_rows_that_a_margin_needs_with_no_disagreement(margin, rows):
    assert paired_binary_interval(0, 0, rows - 1)[0] < -margin <= paired_binary_interval(0, 0, rows)[0]


@settings(max_examples=15)
@given(st.integers(0, 60), st.integers(0, 60), st.integers(0, 500))
def test_the_melded_interval_contains_the_estimate_and_is_symmetric(wins, losses, ties):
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
    """One row in thirty collapses. A t interval is too optimistic in over a third of such samples."""
    random, rate, too_kind = np.random.default_rng(0), 1 / 30, 0
    for _ in range(100):
        deltas = np.where(random.random(30) < rate, -0.9, random.normal(0, 0.01, 30))
        too_kind += bounded_mean_interval(deltas, -1, 1)[0] > -0.9 * rate
    assert too_kind <= 2


def test_the_suggested_number_of_rows_decides_the_limit():
    before, after = [1] * 5 + [0] * 95, [0] * 95 + [1] * 5
    rows = Paired(before, after).rows_to_decide(-0.05)
    assert Paired(before, after).interval(copies=rows / 100)[0] >= -0.05
    assert Paired(before, after).interval(copies=0.97 * rows / 100)[0] < -0.05
    assert Paired(before, after).rows_to_decide(0) is None


@pytest.mark.parametrize(("wins", "losses", "n"), [(1, 0, 1), (1, 0, 9), (0, 1, 2), (7, 1, 8), (9, 1, 12), (10, 2, 40)])
@pytest.mark.parametrize("confidence", [0.2, 0.95])
def test_the_melded_interval_matches_a_simulation_of_its_definition(wins, losses, n, confidence):
    """Simulate the least favourable share of rows that disagree, times the lead of wins among those rows."""
    draw, tail, disagree = np.random.default_rng(0).gamma, (1 - confidence) / 2, wins + losses

    def share(first, second):
        some = draw(first, size=200_000)
        return some / (some + draw(second, size=200_000))

    def lower(wins, losses):
        lead = 2 * share(wins, losses + 1) - 1
        positive = np.quantile(lead, tail) >= 0
        return np.quantile(lead * share(disagree + (not positive), n - disagree + positive), tail)

    expected = lower(wins, losses), -lower(losses, wins)
    assert paired_binary_interval(wins, losses, n, confidence) == pytest.approx(expected, abs=0.008)


@pytest.mark.parametrize("scores", [[0, 1, 1, 1], [0, 0.25, 1, 1]], ids=["pass or fail", "graded"])
def test_an_interval_scales_with_its_range_and_treats_copies_as_rows(scores):
    before, after = scores * 5, [1, 1, 0, 1] * 5
    unit = Paired(before, after)
    assert (unit.interval() == bounded_mean_interval(unit.deltas, -1, 1)) == (0.25 in scores)
    scaled = Paired([1 + 4 * each for each in before], [1 + 4 * each for each in after], (1, 5))
    assert scaled.interval() == pytest.approx([4 * end for end in unit.interval()])
    assert unit.interval(copies=3) == pytest.approx(Paired(before * 3, after * 3).interval())


def test_the_bounded_interval_stays_exact_on_many_rows_and_on_almost_nothing():
    assert bounded_mean_interval([0, 1] * 50_000, 0, 1) == pytest.approx(
        tuple(reference.binomtest(50_000, 100_000).proportion_ci()), abs=1e-6
    )
    assert bounded_mean_interval([1e-4] * 9, 0, 1)[0] == pytest.approx(1e-4 * 0.025 ** (1 / 9), rel=1e-3)
    assert bounded_mean_interval([1, 0], 0, 1, weights=[1e-12, 1])[0] == 0


def test_rounds_end_where_they_should_and_share_the_error():
    assert [round_ends(rows) for rows in (95, 96, 240)] == [[95], [64, 96], [64, 160, 240]]
    assert [round_error(number, 3) for number in (1, 2, 3)] == pytest.approx([0.00625, 0.00625, 0.0375])
    with pytest.raises(ValueError, match="no round"):
        round_error(4, 3)


@pytest.mark.parametrize(("limit", "rows"), [(0.4, 110), (0.6, 110), (0.5, None)])
def test_the_suggested_number_of_rows_is_the_smallest_that_decides(limit, rows):
    halves = Unpaired([0, 1] * 5)
    needed = halves.rows_to_decide(limit)
    assert needed == (rows and pytest.approx(rows, rel=0.1))
