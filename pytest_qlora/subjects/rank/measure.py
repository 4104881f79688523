"""The same brief training at several ranks, or at several values of any setting."""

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

_SET_ASIDE = 0.2
"""The largest share of the training rows that becomes validation rows where the recipe names none."""


def ranks_of(lab: Lab) -> list[int]:
    rank = lab.trainer.lora["r"]
    ranks = lab.recipe.probe.ranks or ([rank // 2, rank * 4] if rank > 1 else [4, 16])
    return sorted({rank, *ranks})


def at_rank(trainer: TrainerSpec, rank: int) -> TrainerSpec:
    """Alpha follows the rank, so that the update's scale stays. rsLoRA's own scaling already sees to that."""
    lora = trainer.lora
    alpha = lora["lora_alpha"]
    if not lora.get("use_rslora") and rank != lora["r"]:
        alpha *= rank / lora["r"]
    return trainer.model_copy(update={"lora": lora | {"r": rank, "lora_alpha": alpha}})


def split_rows(lab: Lab) -> tuple[list[Row], list[Sample], list[str]]:
    """The rows to train on, the rows to score for each cohort, and which cohorts those are validation rows for."""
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
            rows = sample_of(training, min(recipe.probe.rows, int(len(training) * _SET_ASIDE)))
            training, seen = apart_from(training, rows), Asked()
        unseen = [row for row in rows if row not in seen and row not in gating]
        if not unseen:
            raise BadInput(f'cohort "{gate.name}" has no validation row that is neither trained on nor gates promotion')
        samples.append(Sample(gate.name, table, sample_of(unseen, recipe.probe.rows)))
        validated.append(gate.name)
    return training, samples, validated


def arm_scores(
    lab: Lab, samples: Sequence[Sample], adapters: Sequence[Adapter], who: str
) -> dict[str, list[list[float]]]:
    """Scores by cohort, seed and row, given one adapter for each seed."""
    scores: dict[str, list[list[float]]] = {}
    for adapter in adapters:
        for sample, done in zip(samples, tuned_completions(lab, samples, adapter, who, shown=0), strict=True):
            answers = score(lab, sample.table, sample.rows, done)
            scores.setdefault(sample.name, []).append([answer.score for answer in answers])
    return scores


def _seeds(lab: Lab) -> list[int]:
    return lab.recipe.probe.seeds or [lab.trainer.training["seed"]]


def train_arm(lab: Lab, trainer: TrainerSpec, training: Sequence[Row], who: str) -> tuple[MemoryTrace, list[Adapter]]:
    """One variant of the recipe: its ledger and, if it did not run out of memory, each seed's adapter."""
    try:
        capacity = target_capacity(lab)
    except CannotMeasure:  # Gains can be judged anywhere; only the ledger needs the target.
        capacity = lab.machine.total_bytes
    trace = lab.workers.measure(memory_job(lab, trainer, capacity, f"measuring memory at {who}"))
    adapters = [
        train_briefly(lab, trainer.with_training(seed=seed), training, f"training briefly at {who}")[0]
        for seed in ([] if trace.out_of_memory else _seeds(lab))
    ]
    return trace, adapters


def rank_frontier(lab: Lab, fault: Fault | None = None) -> Frontier:
    recipe = lab.recipe
    training, samples, validated = split_rows(lab)
    arms: list[Arm] = []
    # Every rank is trained before any is scored, so that all are scored on one load of the base.
    runs = {rank: train_arm(lab, at_rank(lab.trainer, rank), training, f"rank {rank}") for rank in ranks_of(lab)}
    for rank, (trace, adapters) in runs.items():
        scores = arm_scores(lab, samples, adapters, f"rank {rank}")
        arms.append(Arm(rank=rank, peak_bytes=trace.needed_bytes, fits=bool(adapters), scores=scores))

    chosen = lab.trainer.lora["r"]
    if isinstance(fault, PaddedRank) and (lower := [arm.rank for arm in arms[:-1] if arm.fits]):
        chosen = arms[-1].rank
        _, adapters = runs[lower[-1]]
        padded = [planted(lab, adapter, "pad", Padding(model=lab.model, rank=chosen)) for adapter in adapters]
        scores = arm_scores(lab, [sample for sample in samples if sample.name in validated], padded, "the control")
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
