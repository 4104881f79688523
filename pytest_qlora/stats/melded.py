"""The melded interval for paired pass/fail scores (Fay and Lumbard, 2021)."""

import functools

from scipy.integrate import quad
from scipy.optimize import brentq
from scipy.special import betainc, betaincinv


def paired_binary_interval(wins: float, losses: float, n: float, confidence: float = 0.95) -> tuple[float, float]:
    """The interval for (wins - losses) / n, where a win is a row that only the adapter passes."""
    if not (n > 0 and wins >= 0 and losses >= 0 and wins + losses <= n * (1 + 1e-12)):
        raise ValueError(f"{wins} wins and {losses} losses cannot come from {n} rows")
    if not 0 < confidence < 1:
        raise ValueError(f"confidence must lie between 0 and 1, not {confidence}")
    tail = (1 - confidence) / 2
    return _lower(wins, losses, n, tail), -_lower(losses, wins, n, tail) + 0.0


@functools.lru_cache(maxsize=4096)
def _lower(wins: float, losses: float, n: float, tail: float) -> float:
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
