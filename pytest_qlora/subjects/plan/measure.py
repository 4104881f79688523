"""Predicting a recipe's memory on CUDA, whatever this machine is. No weight is read."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from pytest_qlora.core import defaults
from pytest_qlora.core.cards import CARDS, Architecture, Card, find_card, sizes_sold
from pytest_qlora.core.errors import BadInput, BadRecipe, NotApplicable, QloraError
from pytest_qlora.core.recipe import LIBRARY_TABLES, Recipe
from pytest_qlora.core.units import GiB
from pytest_qlora.data.base_files import has_tokenizer
from pytest_qlora.lab.faults import Fault
from pytest_qlora.lab.gpus import installed_gpus
from pytest_qlora.lab.jobs import Job, PinnedRows
from pytest_qlora.lab.lab import Lab, default_trainer
from pytest_qlora.lab.workers import Workers
from pytest_qlora.subjects.memory.evidence import PhasePeak
from pytest_qlora.subjects.memory.faults import NominalCapacity, OversizedRank
from pytest_qlora.subjects.plan.evidence import (
    PERSISTENT,
    Advice,
    AdviceJob,
    Grid,
    GridJob,
    PlannedRun,
    PredictedPeak,
    Prediction,
    PredictJob,
    Preflight,
    ShapeBudget,
    highest,
)
from pytest_qlora.subjects.validation import library_tables_job


def named_target(recipe: Recipe) -> Card | None:
    """A bare capacity is taken to be part of an H200, the card on which predictions were validated."""
    target = recipe.target
    if target.usable_bytes is None:
        return None
    if target.card and not target.capacity:
        return target.card
    if card := target.card:
        name = f"{card.model} limited to {target.capacity}"
        return Card(name, target.usable_bytes, target.usable_bytes, card.architecture, count=card.count)
    return Card(f"a card of {target.capacity}", target.usable_bytes, target.usable_bytes, "hopper")


@dataclass
class Planner:
    lab: Lab
    target: Card
    lengths: Sequence[int] | None = None
    card_as_written: str | None = None

    @cached_property
    def as_written(self) -> PlannedRun:
        recipe = self.lab.recipe
        if recipe.lora is None:
            raise BadInput(f"{recipe.file.name} has no [lora] table, which a plan needs")
        dtype = defaults.model_dtype(recipe, "cuda", bf16=True)
        return PlannedRun(
            model=self.lab.without_weights("cuda", dtype),
            trainer=self.lab.trainer_on("cuda", dtype),
            architecture=self.target.architecture,
            expandable_segments="expandable_segments:True" in self._allocator_options,
            processes=self.target.count,
        )

    @property
    def _allocator_options(self) -> list[str]:
        """As a measurement would have them: from `[target]`, else from the environment."""
        variables = (self.lab.workers.environment.get(f"PYTORCH{name}_ALLOC_CONF", "") for name in ("", "_CUDA"))
        return [option for value in variables for option in value.replace(" ", "").split(",") if option]

    @property
    def run(self) -> PlannedRun:
        return self.as_written.on(self.target.architecture)

    @cached_property
    def rows(self) -> PinnedRows | None:
        usable = self.lab.recipe.data and not self.lengths and has_tokenizer(self.run.model.folder.path)
        return self.lab.pinned_training_rows if usable else None

    @property
    def notes(self) -> list[str]:
        notes = []
        if len(sold := sizes_sold(self.card_as_written or "")) > 1:
            notes.append(
                f'This card comes in two sizes. The plan is for {sold[0].name}; the other is "{sold[1].name}".'
            )
        if self.target.estimated:
            notes.append(f"The usable size of {self.target.model} is an estimate; [target] capacity sets the real one.")
        if self.target.count > 1:
            notes.append(
                f"This is the peak on each of {self.target.count} cards under DDP; each holds the whole model."
            )
        if substitutes := self.as_written.substitutes(self.target.architecture):
            instead = "float16" + " and SDPA" * ("base.attn_implementation" in substitutes)
            notes.append(f"{self.target.name} has no bfloat16 or FlashAttention, so this plan uses {instead}.")
        if self.lab.recipe.data and not self.lengths and not self.rows:
            notes.append("[data] was not read, because the base has no tokenizer files.")
        if others := [option for option in self._allocator_options if not option.startswith("expandable_segments")]:
            notes.append(f"The allocator options {', '.join(others)} are not modelled.")
        return notes

    @cached_property
    def workers(self) -> Workers:
        """With any GPU hidden: a plan must not take its memory, nor wait for it."""
        theirs = self.lab.workers
        if not installed_gpus():
            return theirs
        return Workers(
            theirs.cache,
            environment=theirs.environment | {"CUDA_VISIBLE_DEVICES": ""},
            fresh_since=theirs.fresh_since,
            stall_seconds=theirs.stall_seconds,
            progress=theirs.progress,
        )

    @cached_property
    def predictions(self) -> list[Prediction]:
        """Of the worst shape, or of `lengths`; then, if there is data, of its rows in their order."""
        recipe = self.lab.recipe
        alike = sorted({card.usable_bytes for card in CARDS if card.architecture == self.target.architecture})
        job = PredictJob(
            label="tracing the recipe",
            run=self.run,
            capacities=[self.target.usable_bytes, *alike],
            rows=self.rows,
            lengths=list(self.lengths) if self.lengths else None,
        )
        over_data = [job.model_copy(update={"in_their_order": True, "label": "tracing the data"})] * bool(self.rows)
        tables = {name: table for name in LIBRARY_TABLES if (table := getattr(recipe, name)) is not None}
        checking = library_tables_job(self.lab, "starting the training stack")
        if checking.tables != tables:
            raise BadInput(f"{recipe.file.name} has a date or a NaN in a library table; quote it if it is text")
        together: list[Job[Any]] = [checking, job, *over_data]  # Starting the stack is much of the cost of each.
        try:
            self.workers.measure_all(together)
        except QloraError:
            if not ((checked := self.workers.cached(checking)) and checked.problems):
                raise
        if problems := self.workers.measure(checking).problems:
            raise BadRecipe(recipe.file.name, problems)
        return self.workers.measure_all([job, *over_data])

    def at_oversized_rank(self) -> Prediction:
        """With an adapter as large as the card. The data and accumulation are left out, since they only add to that."""
        job = PredictJob(
            label="tracing the recipe (control)",
            run=self.run.changed({"training.gradient_accumulation_steps": 1}),
            capacities=[self.target.usable_bytes],
            adapter_bytes=self.target.nominal_bytes,
        )
        return self.workers.measure(job)

    def advice(self, *, every_change: bool, other_cards: bool) -> Advice:
        job = AdviceJob(
            label="trying alternatives",
            run=self.run,
            predicted=highest(self.predictions[0].peaks),
            capacity_bytes=self.target.usable_bytes,
            fused_trainer=default_trainer(),
            rows=self.rows,
            every_change=every_change,
            other_cards=other_cards,
        )
        return self.workers.measure(job)

    def grid(self) -> Grid:
        predicted = highest(self.predictions[0].peaks)
        return self.workers.measure(GridJob(label="tracing the grid", run=self.run, predicted=predicted))


def gate_target(lab: Lab) -> Card:
    """The GPU that the contracts are for: the named one, else the one that runs them."""
    target = lab.recipe.target
    if target.gpu and (named := named_target(lab.recipe)):
        return named
    machine = lab.machine
    if machine.kind != "cuda":
        raise NotApplicable("the target is a CPU, and only a GPU's memory is predicted; name one as [target] gpu")
    usable = target.usable_bytes or machine.total_bytes
    architecture: Architecture = "ampere" if machine.bf16 else "turing"
    if any(family in machine.name for family in ("H100", "H200", "H800", "B200", "B300")):
        architecture = "hopper"
    return Card(machine.name, -(-usable // GiB) * GiB, usable, architecture)


def default_target() -> Card:
    return find_card("H200")


def preflight(lab: Lab, fault: Fault | None = None) -> Preflight:
    target = gate_target(lab)
    planner = Planner(lab, target)
    shapes, *over_data = [planner.at_oversized_rank()] if isinstance(fault, OversizedRank) else planner.predictions
    peaks = shapes.peaks_on(target.usable_bytes)
    budgets = [
        _budget("typical", [peak for peak in peaks if peak.step == "typical"]),
        _budget("worst", peaks),
        *(_budget("data", prediction.peaks_on(target.usable_bytes)) for prediction in over_data),
    ]
    context = highest(peaks).tenant_bytes["context"]
    usable = target.nominal_bytes if isinstance(fault, NominalCapacity) else target.usable_bytes - context
    return Preflight(target=target.name, nominal_bytes=target.nominal_bytes, usable_bytes=usable, budgets=budgets)


def predicted_ledger(lab: Lab) -> list[PhasePeak]:
    """The preflight's phases, to show beside the measured ones; none for a CPU or for what cannot be traced."""
    try:
        target = gate_target(lab)
        peaks = Planner(lab, target).predictions[0].peaks_on(target.usable_bytes)
    except QloraError:
        return []
    return [PhasePeak(**peak.model_dump(exclude={"tenant_bytes"})) for peak in peaks]


def _budget(name: str, peaks: Sequence[PredictedPeak]) -> ShapeBudget:
    peak = highest(peaks)
    persistent = sum(size for tenant, size in peak.tenant_bytes.items() if tenant in PERSISTENT)
    passing = peak.used_bytes - peak.tenant_bytes["context"] - persistent
    return ShapeBudget(name=name, shape=peak.shape, persistent_bytes=persistent, peak_bytes=passing)
