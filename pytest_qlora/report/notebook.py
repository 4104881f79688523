"""A receipt for pandas and for notebooks."""

from dataclasses import asdict
from typing import Any

from pytest_qlora.core.text import printable
from pytest_qlora.gate.receipt import Receipt
from pytest_qlora.report import views
from pytest_qlora.report.html import notebook_table
from pytest_qlora.report.rows import receipt_records


class ReceiptRows(list[dict[str, Any]]):
    """One dict for each scored row. `cohorts` has one for each verdict on a change from the base or a baseline."""

    def __init__(self, receipt: Receipt) -> None:
        super().__init__(receipt_records(run := receipt.predicate))
        self.decision, self.reasons, self.unverified = run.decision, run.reasons, run.unverified
        self._changes = [*views.cohort_rows(run), *views.baseline_rows(run)]
        self.cohorts = [asdict(row) for row in self._changes]
        self._lead = [
            f"{run.decision}: {views.headline(run)}",
            views.adapter_line(receipt),
            *views.scope(run),
            *run.reasons,
        ]

    @property
    def rows(self) -> list[dict[str, Any]]:
        return list(self)

    def _repr_html_(self) -> str:
        return notebook_table(self._lead, views.COHORT_COLUMNS, [row.cells for row in self._changes])

    def __repr__(self) -> str:
        return printable(f"<{len(self):,} scored rows of a receipt: {self._lead[0]}>")
