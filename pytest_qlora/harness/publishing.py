"""Writes a run's outputs other than the receipt: the HTML report, rows.csv, the GitHub summary and JUnit properties."""

import os
from pathlib import Path

import pytest

from pytest_qlora.core.errors import BadInput
from pytest_qlora.core.files import write_atomically
from pytest_qlora.gate.comparison import Comparison, compare_with_promoted
from pytest_qlora.gate.receipt import Receipt
from pytest_qlora.gate.releases import releases_of
from pytest_qlora.report import html, markdown
from pytest_qlora.report.rows import receipt_records, records_csv, suite_properties


def comparison_with_promoted(receipt: Receipt, recipe_file: Path) -> Comparison | None:
    return compare_with_promoted(receipt, releases_of(recipe_file)) if receipt.predicate.evidence else None


def write_report(receipt: Receipt, promoted: Comparison | None, path: Path) -> None:
    if path.exists():
        raise BadInput(f"{path} exists and is not a report, so it is not overwritten")
    write_atomically(path, html.page(receipt, promoted))


def rows_beside(receipt: Path) -> Path:
    """Return the path of the CSV file of scored rows that goes with a receipt."""
    stem = receipt.name.removesuffix(".json")
    return receipt.with_name("rows.csv" if stem == "receipt" else f"{stem}.rows.csv")


def is_table_of_rows(path: Path) -> bool:
    if not path.is_file():
        return False
    with path.open("rb") as file:
        return file.readline(1000).startswith(b"cohort,line,prompt,reference,answer,score,")


def write_rows(receipt: Receipt, path: Path) -> Path | None:
    """Write the scored rows as CSV and return the path, or return None if no row was scored."""
    if not (records := receipt_records(receipt.predicate)):
        return None
    if path.exists():
        raise BadInput(f"{path} exists and is not a run's rows, so it is not overwritten")
    write_atomically(path, records_csv(records))
    return path


def append_step_summary(receipt: Receipt, promoted: Comparison | None) -> None:
    if path := os.environ.get("GITHUB_STEP_SUMMARY"):
        with open(path, "a", encoding="utf-8") as file:
            file.write(markdown.summary(receipt, promoted) + "\n")


def add_junit_properties(config: pytest.Config, receipt: Receipt) -> None:
    """Add the decision to the JUnit XML as properties of the suite, and have pytest write that file again.

    pytest offers the suite's properties only to fixtures, and first writes the file before the decision is known.
    """
    for plugin in config.pluginmanager.get_plugins():
        if type(plugin).__name__ == "LogXML":
            for name, value in suite_properties(receipt).items():
                plugin.add_global_property(name, value)
            plugin.pytest_sessionfinish()
