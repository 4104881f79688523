"""How often the rounds pass an adapter whose true loss equals the limit, and how many rows they take. 2.5% is promised.

python benchmarks/rounds.py [SAMPLES]

Each sample goes through `checks.does_not_regress` itself. The baseline looks after the same rounds with a plain 95%
interval each time.
"""

import sys

import numpy as np

from pytest_qlora import checks
from pytest_qlora.core.evidence.cohorts import Answer, CohortScores, Pair, Round
from pytest_qlora.stats.paired import Paired
from pytest_qlora.stats.rounds import round_ends

CASES = {  # Rows, the limit, and the chances that a row is lost and that it is won.
    "at the limit, no row won": (300, 0.15, 0.15, 0),
    "at the limit, 10% of rows won": (300, 0.15, 0.25, 0.10),
    "at the limit, 500 rows, 5% won": (500, 0.15, 0.20, 0.05),
    "a habit at its limit of 0.05": (2000, 0.05, 0.05, 0),
    "a habit at its limit of 0.35": (300, 0.35, 0.35, 0),
    "healthy, 2 points lost": (300, 0.15, 0.06, 0.04),
    "healthy, 9 points lost, 300 rows": (300, 0.15, 0.125, 0.035),
    "healthy, 9 points lost, 500 rows": (500, 0.15, 0.125, 0.035),
    "harmed, 45 points lost": (300, 0.15, 0.47, 0.02),
}
PAIRS = [Pair(line=1, prompt="", base=Answer(score=b), adapter=Answer(score=a)) for b, a in ((1, 0), (0, 1), (1, 1))]


def after(pairs, ends, number):
    scores = CohortScores(
        name="simulated",
        scorer="exact",
        pairs=pairs[: ends[number - 1]],
        max_new_tokens=1,
        batch_size=1,
        leakage_checked=True,
        round=Round(number=number, of=len(ends)),
    )
    return scores.continued_by(lambda _: after(pairs, ends, number + 1))


def passes_unadjusted(pairs, ends, limit):
    for end in ends:
        low, high = Paired([p.base.score for p in pairs[:end]], [p.adapter.score for p in pairs[:end]]).interval()
        if low >= -limit or high < -limit:
            return low >= -limit
    return False


def main(samples):
    random = np.random.default_rng(0)
    Paired.rows_to_decide = lambda *_: None  # It words an inconclusive verdict, and would take most of the time.
    print(f"{'adapter':<36}{'held':>8}{'violated':>10}{'mean rows':>11}{'held, unadjusted':>18}")
    for name, (rows, limit, lost, won) in CASES.items():
        ends, found = round_ends(rows), []
        for _ in range(samples):
            pairs = [PAIRS[kind] for kind in random.choice(3, rows, p=[lost, won, 1 - lost - won])]
            verdict = checks.does_not_regress(after(pairs, ends, 1), by_more_than=limit)
            outcome = (verdict.status == "held", verdict.status == "violated", verdict.figures["rows"])
            found.append((*outcome, passes_unadjusted(pairs, ends, limit)))
        held, violated, used, unadjusted = np.mean(found, axis=0)
        print(f"{name:<36}{held:>8.1%}{violated:>10.1%}{used:>11.0f}{unadjusted:>18.1%}", flush=True)


if __name__ == "__main__":
    main(int(sys.argv[1]) if sys.argv[1:] else 4000)
