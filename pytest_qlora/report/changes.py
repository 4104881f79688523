"""A comparison of two receipts, for the terminal."""

from collections.abc import Iterator
from typing import Any

from pytest_qlora.core.text import signed
from pytest_qlora.core.units import format_size
from pytest_qlora.gate.comparison import Change, Comparison


def comparison_lines(comparison: Comparison) -> Iterator[str]:
    """Only what differs."""
    moved = [cohort for cohort in comparison.cohorts if cohort.wins or cohort.losses]
    width = max((len(cohort.name) for cohort in moved), default=0)
    if moved or comparison.not_comparable:
        yield "cohorts (the second adapter against the first, with the 95% interval)"
    for c in moved:
        rows = f"{c.wins:,} better and {c.losses:,} worse of {c.rows:,}"
        yield f"  {c.name:<{width}}  {c.before:.3f} -> {c.after:.3f}  {signed(c.delta, c.low, c.high)}  {rows}"
    yield from (f"  {name}: not compared: {why}" for name, why in comparison.not_comparable.items())
    sections = {
        section: lines for section, changes in comparison.changes.items() if (lines := list(_lines(section, changes)))
    }
    for section, lines in sections.items():
        yield from (section, *lines)
    if not sections:
        yield "the adapter, recipe, files, limits, results and environment are the same"


def _lines(section: str, changes: list[Change]) -> Iterator[str]:
    for name, *values in changes:
        old, new = (_shown(section, value) for value in values)
        if old != new:
            yield f"  {name}: {old} -> {new}"


def _shown(section: str, value: Any) -> str:
    if value is None:
        return "(none)"
    if section == "memory":
        return format_size(value)
    return str(value)[:12] if section in ("candidate", "inputs") else str(value)
