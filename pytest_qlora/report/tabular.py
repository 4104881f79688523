"""Cohorts and rows as CSV, and the run as properties for JUnit XML."""

import csv
import io
import unicodedata
from collections.abc import Mapping, Sequence

from pytest_qlora.core.text import printable
from pytest_qlora.data.adapter_files import WEIGHTS
from pytest_qlora.gate.receipt import Receipt
from pytest_qlora.report.views import baseline_rows, cohort_rows

_COLUMNS = ("contract", "scorer", "rows", "base", "adapter", "delta", "low", "high", "limit", "status")


def cohorts_csv(receipt: Receipt) -> str:
    text = io.StringIO()
    writer = csv.writer(text, lineterminator="\n")
    writer.writerow(["cohort", *_COLUMNS])
    for row in (*cohort_rows(receipt.predicate), *baseline_rows(receipt.predicate)):
        writer.writerow(_cell(getattr(row, column)) for column in ("name", *_COLUMNS))
    return text.getvalue()


def records_csv(records: Sequence[Mapping[str, object]]) -> str:
    text = io.StringIO()
    csv.writer(text, lineterminator="\n").writerows(
        [*records[:1], *(map(_cell, record.values()) for record in records)]
    )
    return text.getvalue()


def inert(text: str) -> str:
    """A spreadsheet runs a cell that begins like a formula, unless an apostrophe stands before it."""
    return f"'{text}" if unicodedata.normalize("NFKC", text).lstrip().startswith(tuple("=+-@")) else text


def _cell(value: object) -> object:
    return inert(printable(value)) if isinstance(value, str) else value


def suite_properties(receipt: Receipt) -> dict[str, str]:
    run = receipt.predicate
    found = {
        "decision": run.decision,
        "reasons": "; ".join(run.reasons),
        "single_purpose": "true" * run.single_purpose,
        "receipt": run.checksum,
        "adapter": receipt.shipped.get(WEIGHTS, ""),
        "device": run.environment.device.name if run.environment else "",
    }
    for row in cohort_rows(run):
        found |= {f"cohort.{row.name}.{key}": f"{getattr(row, key):.6g}" for key in ("base", "adapter", "low", "high")}
    return {printable(f"qlora.{name}"): printable(value) for name, value in found.items() if value}
