"""Simulate how often scoring in rounds passes an adapter, and how many rows it takes.

    python benchmarks/rounds.py [SAMPLES]

An adapter whose true loss equals the limit should pass at most 2.5% of the time. Each round is judged by
`checks.does_not_regress` itself. The unadjusted column judges the same rounds with a plain 95% interval each time.
"""

import functools
import sys

import numpy as np
from tabulate import tabulate

from pytest_qlora import checks
from pytest_qlora.stats.paired import Paired
from pytest_qlora.stats.rounds import round_ends
from pytest_qlora.subjects.quality.evidence import Answer, CohortScores, Pair, Round

CASES = {  # Each has the number of rows, the limit, and the chances that the adapter loses a row and that it wins one.
    "at the limit, no row won": (300, 0.15, 0.15, 0),
    "at the limit, 10% of rows won": (300, 0.15, 0.25, 0.10),
    "at the limit, 500 rows, 5% won": (500, 0.15, 0.20, 0.05),
    "a habit at its limit of 0.05": (1000, 0.05, 0.05, 0),
    "a habit at its limit of 0.35": (300, 0.35, 0.35, 0),
    "healthy, 2 points lost": (300, 0.15, 0.06, 0.04),
    "healthy, 9 points lost, 300 rows": (300, 0.15, 0.125, 0.035),
    "healthy, 9 points lost, 500 rows": (500, 0.15, 0.125, 0.035),
    "harmed, 45 points lost": (300, 0.15, 0.47, 0.02),
}
PAIRS = [Pair(line=1, prompt="", base=Answer(score=b), adapter=Answer(score=a)) for b, a in ((1, 0), (0, 1), (1, 1))]


@functools.cache
def status(counts, limit, last):
    scores = CohortScores(
        name="simulated",
        scorer="exact",
        pairs=[pair for pair, times in zip(PAIRS, counts, strict=True) for _ in range(times)],
        max_new_tokens=1,
        batch_size=1,
        leakage_checked=True,
        round=last,
    )
    return checks.does_not_regress(scores, by_more_than=limit).status


def outcome(kinds, limit, *, adjusted):
    """Return the status after the first round that decides, and the number of rows scored by then."""
    ends = round_ends(len(kinds))
    for number, end in enumerate(ends, start=1):
        last = Round(number=number, of=len(ends)) if adjusted else None
        if (found := status(tuple(np.bincount(kinds[:end], minlength=3)), limit, last)) != "inconclusive":
            break
    return found, end


def main(samples):
    random = np.random.default_rng(0)
    Paired.rows_to_decide = lambda *_: None  # It only serves a message, and would take most of the time.
    table = []
    for name, (rows, limit, lost, won) in CASES.items():
        found = []
        for kinds in random.choice(3, (samples, rows), p=[lost, won, 1 - lost - won]):
            (ours, used), (plain, _) = (outcome(kinds, limit, adjusted=adjusted) for adjusted in (True, False))
            found.append((ours == "held", ours == "violated", used, plain == "held"))
        table.append((name, *np.mean(found, axis=0)))
    headers = ["adapter", "held", "violated", "mean rows", "held, unadjusted"]
    print(tabulate(table, headers, floatfmt=("", ".1%", ".1%", ".0f", ".1%")))


if __name__ == "__main__":
    main(int(sys.argv[1]) if sys.argv[1:] else 10_000)
