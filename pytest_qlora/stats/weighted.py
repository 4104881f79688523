"""Gaffke's bound for a weighted mean: of clusters that differ in size, or of a stratified sample."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray
from scipy.optimize import brentq

from pytest_qlora.stats.bounded import _BINS, _chance_below_zero


def weighted_mean_interval(
    values: Sequence[float],
    weights: Sequence[float],
    lowest: float,
    highest: float,
    confidence: float = 0.95,
    *,
    copies: float = 1,
) -> tuple[float, float]:
    """Each value is one independent observation, whatever its weight."""
    span, tail = highest - lowest, (1 - confidence) / 2
    unit, sizes = np.clip((np.asarray(values, dtype=float) - lowest) / span, 0, 1), np.asarray(weights, dtype=float)
    return lowest + span * _lower(unit, sizes, copies, tail), highest - span * _lower(1 - unit, sizes, copies, tail)


def _lower(unit: NDArray[np.float64], sizes: NDArray[np.float64], copies: float, tail: float) -> float:
    if len(unit) > _BINS:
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
