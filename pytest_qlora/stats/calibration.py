"""How far a model's confidence is from its accuracy."""

from collections.abc import Sequence

_BINS = 10


def calibration_error(confidences: Sequence[float], right: Sequence[float]) -> float:
    """Expected calibration error of the top choice, over ten bins of equal width (Guo et al., 2017)."""
    gaps = [0.0] * _BINS
    for confidence, score in zip(confidences, right, strict=True):
        gaps[min(int(confidence * _BINS), _BINS - 1)] += confidence - score
    return sum(map(abs, gaps)) / len(confidences)
