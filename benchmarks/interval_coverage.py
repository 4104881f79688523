"""Simulate how often an interval's lower end is above the true mean, for our interval and for Student's t.

    python benchmarks/interval_coverage.py [SAMPLES]

That is the error that lets a regression pass. A 95% interval promises that it happens at most 2.5% of the time.
"""

import sys

import numpy as np
from scipy import stats
from tabulate import tabulate

from pytest_qlora.stats.intervals import bounded_mean_interval

random = np.random.default_rng(0)
CHANGES = {
    "normal": (0.0, lambda n: random.normal(0, 0.15, n)),
    "skewed (exponential losses)": (-0.08, lambda n: -random.exponential(0.08, n)),
    "3% of rows collapse": (-0.027, lambda n: np.where(random.random(n) < 0.03, -0.9, random.normal(0, 0.01, n))),
    "all or nothing": (0.4, lambda n: np.where(random.random(n) < 0.3, -1.0, 1.0)),
}


def main(samples):
    table = []
    for name, (mean, draw) in CHANGES.items():
        for rows in (20, 100):
            drawn = [draw(rows) for _ in range(samples)]
            ours = np.mean([bounded_mean_interval(values, -1, 1)[0] > mean for values in drawn])
            margin = stats.t.ppf(0.975, rows - 1) / np.sqrt(rows)
            student = np.mean([values.mean() - margin * values.std(ddof=1) > mean for values in drawn])
            table.append((name, rows, ours, student))
    print(tabulate(table, ["change per row", "rows", "ours", "t"], floatfmt=".1%"))


if __name__ == "__main__":
    main(int(sys.argv[1]) if sys.argv[1:] else 1000)
