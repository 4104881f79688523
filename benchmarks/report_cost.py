"""Compare the CPU time of drawing the HTML report with that of writing the receipt.

    python benchmarks/report_cost.py qlora-out/receipt.json

Both are timed on the receipt as it is, and again with 10,000 rows in each cohort.
"""

import itertools
import sys
import time
from pathlib import Path

from pytest_qlora.gate.reading import read_document
from pytest_qlora.report.html import page


def cpu_seconds(action):
    started = time.process_time()
    action()
    return time.process_time() - started


def main(path: Path) -> None:
    for rows in (None, 10_000):
        receipt = read_document(path).receipt()
        for evidence in receipt.predicate.evidence.values():
            if rows and evidence.kind == "CohortScores":
                evidence.data["pairs"] = list(itertools.islice(itertools.cycle(evidence.data["pairs"]), rows))
        writing = cpu_seconds(lambda receipt=receipt: receipt.sealed().as_json())
        drawing = cpu_seconds(lambda receipt=receipt: page(receipt))
        size = f"{rows:,} rows in each of {len(receipt.predicate.cohorts)} cohorts" if rows else "as it is"
        print(f"{size}: report {drawing:.2f} s, receipt {writing:.2f} s, ratio {drawing / writing:.1f}")


if __name__ == "__main__":
    main(Path(sys.argv[1]))
