"""Which tables of the recipe each fixture reads."""

from collections.abc import Iterable

_TABLES = {
    "adapter_files": ("adapter",),
    "against": ("adapter", "cohorts"),
    "brief_run": ("lora", "data"),
    "candidate": ("adapter",),
    "cohorts": ("adapter", "cohorts"),
    "frontier": ("lora", "data", "cohorts"),
    "habits": ("adapter", "cohorts"),
    "label_masks": ("lora", "data"),
    "memory": ("lora",),
    "merged": ("adapter", "cohorts"),
    "package": ("adapter", "cohorts"),
    "paging": ("lora",),
    "preflight": ("lora",),
    "probe": ("adapter",),
    "resumed_run": ("lora", "data"),
    "servable": ("adapter",),
    "served": ("adapter", "cohorts"),
    "shapes": ("lora", "data"),
    "training_data": ("data",),
    "training_run": ("adapter",),
}


def tables_read_by(fixtures: Iterable[str]) -> list[str]:
    """Here "adapter" stands for a candidate, given or trained."""
    return [table for fixture in fixtures for table in _TABLES.get(fixture, ())]
