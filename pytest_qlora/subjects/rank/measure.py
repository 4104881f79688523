"""Runs the same brief training at several ranks, or at several values of any setting for `qlora sweep`."""

from collections.abc import Iterator, Sequence
from pathlib import Path
from statistics import fmean
from typing import Any

from pytest_qlora.core.errors import BadInput, CannotMeasure
from pytest_qlora.core.frozen import Frozen
from pytest_qlora.core.recipe import read_tables
from pytest_qlora.core.rows import Row, sample_of
from pytest_qlora.data.adapter_files import Adapter
from pytest_qlora.data.questions import Asked, apart_from
from pytest_qlora.lab.candidate import planted, train_briefly
from pytest_qlora.lab.evidence import Padding
from pytest_qlora.lab.faults import Fault
from pytest_qlora.lab.jobs import TrainerSpec
from pytest_qlora.lab.lab import Lab
from pytest_qlora.subjects.memory.evidence import MemoryTrace
from pytest_qlora.subjects.memory.measure import memory_job, target_capacity
from pytest_qlora.subjects.quality.measure.answers import tuned_completions
from pytest_qlora.subjects.quality.measure.samples import Sample, gate_sample, groups_of, trained_questions
from pytest_qlora.subjects.quality.scorers.scoring import score
from pytest_qlora.subjects.rank.evidence import Arm, Frontier
from pytest_qlora.subjects.rank.faults import PaddedRank
from pytest_qlora.subjects.validation import open_lab

_MAX_VALIDATION_SHARE = 0.2
"""The largest share of the training rows that is set aside for validation, if the recipe has no validation rows."""


def rank_frontier(lab: Lab, fault: Fault | None = None) -> Frontier:
    """Train briefly at the recipe's rank and at the ranks to compare it with, and score each adapter."""
    recipe = lab.recipe
    training, samples, validated = _split_rows(lab)
    arms: list[Arm] = []
    # All ranks are trained before any is scored, so that scoring loads the base only once.
    runs = {rank: _train_arm(lab, _at_rank(lab.trainer, rank), training, f"rank {rank}") for rank in _ranks_to_try(lab)}
    for rank, (trace, adapters) in runs.items():
        scores = _arm_scores(lab, samples, adapters, f"rank {rank}")
        arms.append(Arm(rank=rank, peak_bytes=trace.needed_bytes, fits=bool(adapters), scores=scores))

    chosen = lab.trainer.lora["r"]
    if isinstance(fault, PaddedRank) and (lower := [arm.rank for arm in arms[:-1] if arm.fits]):
        chosen = arms[-1].rank
        _, adapters = runs[lower[-1]]
        padded = [planted(lab, adapter, "pad", Padding(model=lab.model, rank=chosen)) for adapter in adapters]
        scores = _arm_scores(lab, [sample for sample in samples if sample.name in validated], padded, "the control")
        arms[-1] = Arm(rank=chosen, peak_bytes=arms[-1].peak_bytes, scores=scores)
    return Frontier(
        chosen_rank=chosen,
        steps=recipe.probe.steps,
        seeds=_seeds(lab),
        arms=arms,
        validation_cohorts=validated,
        groups={sample.name: groups_of(sample) for sample in samples},
        score_ranges={name: (table.score_range[0], table.score_range[1]) for name, table in recipe.row_cohorts.items()},
    )


class Point(Frozen):
    """The result of one value in a sweep."""

    value: Any
    fits: bool
    peak_bytes: int
    tokens_per_second: float | None
    scores: dict[str, float]
    validation_cohorts: list[str]


def sweep(file: Path, table: str, key: str, values: Sequence[Any]) -> Iterator[Point]:
    """Train and score the recipe with `table.key` set to each value. All variants are validated before any runs."""
    given = read_tables(file).get(table, {})
    needs = dict.fromkeys(("lora", "data", "cohorts"), "a sweep")
    labs = [open_lab(file, {table: given | {key: value}}, needs=lambda _: needs) for value in values]
    for value, lab in zip(values, labs, strict=True):
        training, samples, validated = _split_rows(lab)
        trace, adapters = _train_arm(lab, lab.trainer, training, f"{key} = {value}")
        scores = _arm_scores(lab, samples, adapters, f"{key} = {value}")
        yield Point(
            value=value,
            fits=trace.out_of_memory is None and trace.needed_bytes <= trace.capacity_bytes,
            peak_bytes=trace.needed_bytes,
            tokens_per_second=trace.pace.tokens_per_second if trace.pace else None,
            scores={name: fmean(score for seed in seeds for score in seed) for name, seeds in scores.items()},
            validation_cohorts=validated,
        )


def _ranks_to_try(lab: Lab) -> list[int]:
    rank = lab.trainer.lora["r"]
    ranks = lab.recipe.probe.ranks or ([rank // 2, rank * 4] if rank > 1 else [4, 16])
    return sorted({rank, *ranks})


def _at_rank(trainer: TrainerSpec, rank: int) -> TrainerSpec:
    """Return the trainer at another rank. Alpha is scaled too, to keep the update's size, unless rsLoRA does that."""
    lora = trainer.lora
    alpha = lora["lora_alpha"]
    if not lora.get("use_rslora") and rank != lora["r"]:
        alpha *= rank / lora["r"]
    return trainer.model_copy(update={"lora": lora | {"r": rank, "lora_alpha": alpha}})


def _split_rows(lab: Lab) -> tuple[list[Row], list[Sample], list[str]]:
    """Return the rows to train on, each cohort's rows to score, and the cohorts for which those are validation rows."""
    recipe, training = lab.recipe, lab.training_rows
    assert recipe.data is not None
    if not recipe.row_cohorts:
        raise BadInput("the rank frontier needs a cohort to choose the rank on")
    main = recipe.probe.cohort or ("task" if "task" in recipe.row_cohorts else next(iter(recipe.row_cohorts)))
    gates = [gate_sample(lab, name) for name in recipe.row_cohorts]
    gating = Asked(row for gate in gates for row in gate.rows)
    samples, validated = [], []
    for gate in gates:
        table, seen = gate.table, trained_questions(lab)
        if table.validation:
            rows = lab.rows(table.validation, table)
        elif gate.name != main:
            samples.append(Sample(gate.name, table, sample_of(gate.rows, recipe.probe.rows)))
            continue
        elif recipe.data.validation:
            rows = lab.rows(recipe.data.validation, recipe.data)
        else:
            rows = sample_of(training, min(recipe.probe.rows, int(len(training) * _MAX_VALIDATION_SHARE)))
            training, seen = apart_from(training, rows), Asked()
        unseen = [row for row in rows if row not in seen and row not in gating]
        if not unseen:
            raise BadInput(f'every validation row of cohort "{gate.name}" is trained on or used to decide promotion')
        samples.append(Sample(gate.name, table, sample_of(unseen, recipe.probe.rows)))
        validated.append(gate.name)
    return training, samples, validated


def _arm_scores(
    lab: Lab, samples: Sequence[Sample], adapters: Sequence[Adapter], who: str
) -> dict[str, list[list[float]]]:
    """Return scores by cohort, seed and row, given one adapter for each seed."""
    scores: dict[str, list[list[float]]] = {}
    for adapter in adapters:
        for sample, done in zip(samples, tuned_completions(lab, samples, adapter, who, shown=0), strict=True):
            answers = score(lab, sample.table, sample.rows, done)
            scores.setdefault(sample.name, []).append([answer.score for answer in answers])
    return scores


def _seeds(lab: Lab) -> list[int]:
    return lab.recipe.probe.seeds or [lab.trainer.training["seed"]]


def _train_arm(lab: Lab, trainer: TrainerSpec, training: Sequence[Row], who: str) -> tuple[MemoryTrace, list[Adapter]]:
    """Measure one variant's ledger, and train it briefly for each seed. There are no adapters if memory ran out."""
    try:
        capacity = target_capacity(lab)
    # Scores can be compared on any machine. Only the memory-ledger contract needs the real target.
    except CannotMeasure:
        capacity = lab.machine.total_bytes
    trace = lab.workers.measure(memory_job(lab, trainer, capacity, f"measuring memory at {who}"))
    adapters = [
        train_briefly(lab, trainer.with_training(seed=seed), training, f"training briefly at {who}")[0]
        for seed in ([] if trace.out_of_memory else _seeds(lab))
    ]
    return trace, adapters
