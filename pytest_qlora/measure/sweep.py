"""One setting varied, with memory, speed and cohort scores side by side."""

from collections.abc import Iterator, Sequence
from pathlib import Path
from statistics import fmean
from typing import Any

from pytest_qlora.core.frozen import Frozen
from pytest_qlora.core.recipe import read_tables
from pytest_qlora.measure.frontier import arm_scores, split_rows, train_arm
from pytest_qlora.measure.validation import open_lab


class Point(Frozen):
    value: Any
    fits: bool
    peak_bytes: int
    tokens_per_second: float | None
    scores: dict[str, float]
    validation_cohorts: list[str]


def sweep(file: Path, table: str, key: str, values: Sequence[Any]) -> Iterator[Point]:
    """Every variant is checked before the first is measured."""
    given = read_tables(file).get(table, {})
    needs = dict.fromkeys(("lora", "data", "cohorts"), "a sweep")
    labs = [open_lab(file, {table: given | {key: value}}, needs=lambda _: needs) for value in values]
    for value, lab in zip(values, labs, strict=True):
        training, samples, validated = split_rows(lab)
        trace, adapters = train_arm(lab, lab.trainer, training, f"{key} = {value}")
        scores = arm_scores(lab, samples, adapters, f"{key} = {value}")
        yield Point(
            value=value,
            fits=trace.out_of_memory is None and trace.needed_bytes <= trace.capacity_bytes,
            peak_bytes=trace.needed_bytes,
            tokens_per_second=trace.pace.tokens_per_second if trace.pace else None,
            scores={name: fmean(score for seed in seeds for score in seed) for name, seeds in scores.items()},
            validation_cohorts=validated,
        )
