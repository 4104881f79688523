"""An interval for the mean of scores that lie in a known range, whatever their distribution.

This is Gaffke's bound: the mean under flat Dirichlet weights over the sample and one extra point at the end of the
range. That point stands for the rare disaster that a small sample has not met, which is what makes the t interval
and the bootstrap pass skewed regressions. On scores of 0 and 1 it is the Clopper-Pearson interval.
"""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray
from scipy.optimize import brentq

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
    return lowest + span * _lower(unit, sizes, copies, tail), highest - span * _lower(1 - unit, sizes, copies, tail)


def _lower(unit: NDArray[np.float64], sizes: NDArray[np.float64], copies: float, tail: float) -> float:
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
