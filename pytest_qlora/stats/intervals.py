"""Confidence intervals for scores in a known range, and for paired pass/fail scores."""

import functools
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray
from scipy.integrate import quad
from scipy.optimize import brentq
from scipy.special import betainc, betaincinv

_BINS = 2000
_LOG_STEP = 0.05


def bounded_mean_interval(
    values: Sequence[float],
    lowest: float,
    highest: float,
    confidence: float = 0.95,
    *,
    weights: Sequence[float] | None = None,
    copies: float = 1,
) -> tuple[float, float]:
    """Return Gaffke's confidence interval for the mean of values between `lowest` and `highest`.

    Each value is one independent observation, whatever its weight (a group's size, or a stratum's share). `copies`
    counts each value that many times, to show what a larger sample would give.
    """
    span, tail = highest - lowest, (1 - confidence) / 2
    unit = np.clip((np.asarray(values, dtype=float) - lowest) / span, 0, 1)
    sizes = np.ones_like(unit) if weights is None else np.asarray(weights, dtype=float)
    low = lowest + span * _lower_bound_of_mean(unit, sizes, copies, tail)
    high = highest - span * _lower_bound_of_mean(1 - unit, sizes, copies, tail)
    return low, high


def paired_binary_interval(wins: float, losses: float, n: float, confidence: float = 0.95) -> tuple[float, float]:
    """Return the confidence interval for (wins - losses) / n, the change in the pass rate over `n` rows.

    A win is a row that only the adapter passes, and a loss is a row that only the base passes.
    """
    if not (n > 0 and wins >= 0 and losses >= 0 and wins + losses <= n * (1 + 1e-12)):
        raise ValueError(f"{wins} wins and {losses} losses cannot come from {n} rows")
    if not 0 < confidence < 1:
        raise ValueError(f"confidence must lie between 0 and 1, not {confidence}")
    tail = (1 - confidence) / 2
    return _melded_lower(wins, losses, n, tail), -_melded_lower(losses, wins, n, tail) + 0.0


def _lower_bound_of_mean(unit: NDArray[np.float64], sizes: NDArray[np.float64], copies: float, tail: float) -> float:
    """Return the lower confidence bound for the weighted mean of values from 0 to 1."""
    if len(unit) > _BINS:  # Rounding down keeps the bound safe, and its cost independent of the sample's size.
        unit = np.floor(unit * _BINS) / _BINS
    if unit.max() <= 1e-9:
        return 0.0
    found, counts = np.unique(np.column_stack([unit, sizes]), axis=0, return_counts=True)
    # The bound adds one unseen observation of 0. Its weight is the expected size of a random row's group.
    points, weights = np.append(found[:, 0], 0.0), np.append(found[:, 1], sizes @ sizes / sizes.sum())
    shapes = np.append(counts * copies, 1.0)

    def excess(bound: float) -> float:
        return _chance_below_zero((points - bound) * weights, shapes) - tail

    start = float(unit.mean()) * 1e-9
    return 0.0 if excess(start) >= 0 else float(brentq(excess, start, float(points.max()), xtol=1e-8))


def _chance_below_zero(factors: NDArray[np.float64], shapes: NDArray[np.float64]) -> float:
    """Compute P(sum of factor x Gamma(shape) <= 0) by inverting the characteristic function (Gil-Pelaez)."""
    spread = np.sqrt(shapes @ factors**2)
    score = float(shapes @ factors / spread)
    if abs(score) > 30:  # The integrand would oscillate faster than the grid, and the chance is all but 0 or 1.
        return float(score < 0)
    step = _LOG_STEP / max(1.0, abs(score) / 4)
    scaled = np.outer(np.exp(np.arange(-16, 16, step)), factors / spread)
    integrand = np.sin(np.arctan(scaled) @ shapes) * np.exp(-0.5 * np.log1p(scaled**2) @ shapes)
    return float(0.5 - integrand.sum() * step / np.pi)


@functools.lru_cache(maxsize=4096)
def _melded_lower(wins: float, losses: float, n: float, tail: float) -> float:
    """Return the lower bound of the melded interval.

    The difference is T x (2B - 1), where T is the share of rows that disagree, and B is the share of wins among those.
    """
    disagree, agree = wins + losses, max(0.0, n - wins - losses)
    positive = wins > 0 and betaincinv(wins, losses + 1, tail) >= 0.5

    @functools.cache  # Every step of the search integrates over much the same points.
    def share(quantile: float) -> float:
        """Return a quantile of T's least favourable bound: the lower if wins clearly lead, else the upper."""
        if positive:
            return float(betaincinv(disagree, agree + 1, quantile))
        return float(betaincinv(disagree + 1, agree, quantile)) if agree > 0 else 1.0

    if wins == 0:
        return -share(1 - tail)

    def excess(difference: float) -> float:
        def given(quantile: float) -> float:
            bound = (1 + difference / max(share(quantile), 1e-300)) / 2
            return float(betainc(wins, losses + 1, min(1.0, max(0.0, bound))))

        return float(quad(given, 0, 1, epsabs=1e-8, epsrel=1e-7, limit=200, full_output=True)[0] - tail)

    return float(brentq(excess, -1, 1, xtol=1e-9))
