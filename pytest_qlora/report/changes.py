"""A comparison of two receipts, for the terminal."""

from collections.abc import Iterator
from typing import Any

from pytest_qlora.core.text import signed
from pytest_qlora.core.units import format_size
from pytest_qlora.gate.comparison import Comparison


def comparison_lines(comparison: Comparison) -> Iterator[str]:
    width = max((len(cohort.name) for cohort in comparison.cohorts), default=0)
    if comparison.cohorts or comparison.not_comparable:
        yield "cohorts (the second adapter against the first, with the 95% interval)"
    for c in comparison.cohorts:
        rows = f"{c.wins:,} better and {c.losses:,} worse of {c.rows:,}"
        yield f"  {c.name:<{width}}  {c.before:.3f} -> {c.after:.3f}  {signed(c.delta, c.low, c.high)}  {rows}"
    yield from (f"  {name}: not compared: {why}" for name, why in comparison.not_comparable.items())
    for section, changes in comparison.changes.items():
        yield section
        yield from (f"  {name}: {_shown(section, old)} -> {_shown(section, new)}" for name, old, new in changes)
    if not comparison.changes:
        yield "the adapter, recipe, files, limits, results and environment are the same"


def _shown(section: str, value: Any) -> str:
    if value is None:
        return "(none)"
    if section == "memory":
        return format_size(value)
    return str(value)[:12] if section in ("candidate", "inputs") else str(value)
