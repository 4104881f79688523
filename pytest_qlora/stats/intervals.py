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
    """Each value is one independent observation, whatever its weight: a cluster's size, or a stratum's share.

    `copies` counts each value that many times, to ask what a larger sample would show.
    """
    span, tail = highest - lowest, (1 - confidence) / 2
    unit = np.clip((np.asarray(values, dtype=float) - lowest) / span, 0, 1)
    sizes = np.ones_like(unit) if weights is None else np.asarray(weights, dtype=float)
    return lowest + span * _lower_of_the_mean(unit, sizes, copies, tail), highest - span * _lower_of_the_mean(
        1 - unit, sizes, copies, tail
    )


def _lower_of_the_mean(unit: NDArray[np.float64], sizes: NDArray[np.float64], copies: float, tail: float) -> float:
    if len(unit) > _BINS:  # Rounding down keeps the bound safe, and its cost independent of the sample's size.
        unit = np.floor(unit * _BINS) / _BINS
    if unit.max() <= 1e-9:
        return 0.0
    found, counts = np.unique(np.column_stack([unit, sizes]), axis=0, return_counts=True)
    # The disaster that the sample has not met is as large as the cluster that a random row belongs to.
    points, weights = np.append(found[:, 0], 0.0), np.append(found[:, 1], sizes @ sizes / sizes.sum())
    shapes = np.append(counts * copies, 1.0)

    def excess(bound: float) -> float:
        return _chance_below_zero((points - bound) * weights, shapes) - tail

    start = float(unit.mean()) * 1e-9
    return 0.0 if excess(start) >= 0 else float(brentq(excess, start, float(points.max()), xtol=1e-8))


def _chance_below_zero(factors: NDArray[np.float64], shapes: NDArray[np.float64]) -> float:
    """P(sum of factor x Gamma(shape) <= 0), by inverting the characteristic function (Gil-Pelaez)."""
    spread = np.sqrt(shapes @ factors**2)
    score = float(shapes @ factors / spread)
    if abs(score) > 30:  # The integrand would oscillate faster than the grid, and the answer is plain.
        return float(score < 0)
    step = _LOG_STEP / max(1.0, abs(score) / 4)
    scaled = np.outer(np.exp(np.arange(-16, 16, step)), factors / spread)
    integrand = np.sin(np.arctan(scaled) @ shapes) * np.exp(-0.5 * np.log1p(scaled**2) @ shapes)
    return float(0.5 - integrand.sum() * step / np.pi)


def paired_binary_interval(wins: float, losses: float, n: float, confidence: float = 0.95) -> tuple[float, float]:
    """The interval for (wins - losses) / n, where a win is a row that only the adapter passes."""
    if not (n > 0 and wins >= 0 and losses >= 0 and wins + losses <= n * (1 + 1e-12)):
        raise ValueError(f"{wins} wins and {losses} losses cannot come from {n} rows")
    if not 0 < confidence < 1:
        raise ValueError(f"confidence must lie between 0 and 1, not {confidence}")
    tail = (1 - confidence) / 2
    return _melded_lower(wins, losses, n, tail), -_melded_lower(losses, wins, n, tail) + 0.0


@functools.lru_cache(maxsize=4096)
def _melded_lower(wins: float, losses: float, n: float, tail: float) -> float:
    """The difference is T x (2B - 1): T is the share of rows that disagree, and B the share of those that are wins."""
    disagree, agree = wins + losses, max(0.0, n - wins - losses)
    positive = wins > 0 and betaincinv(wins, losses + 1, tail) >= 0.5

    @functools.cache  # Every step of the search integrates over much the same points.
    def share(quantile: float) -> float:
        """T at its least favourable: low where disagreements favour the adapter, high where they may not."""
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
