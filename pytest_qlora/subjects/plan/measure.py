"""Predicts a recipe's memory on CUDA. This works on any machine, and reads no weights."""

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
    highest_peak,
)
from pytest_qlora.subjects.plan.faults import NominalCapacity, OversizedRank
from pytest_qlora.subjects.validation import library_tables_job


@dataclass
class Planner:
    """Runs the jobs that predict one recipe's memory on one target."""

    lab: Lab
    target: Card
    lengths: Sequence[int] | None = None
    card_as_written: str | None = None
    """The card's name as the user typed it, which may match more than one size."""

    @cached_property
    def as_written(self) -> PlannedRun:
        """The run as the recipe describes it, before any changes for an older card."""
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
        """The allocator options that a measurement would use: from `[target]`, or else from the environment."""
        variables = (self.lab.workers.environment.get(f"PYTORCH{name}_ALLOC_CONF", "") for name in ("", "_CUDA"))
        return [option for value in variables for option in value.replace(" ", "").split(",") if option]

    @property
    def run(self) -> PlannedRun:
        """The run that is traced: the recipe, changed where the target lacks a feature."""
        return self.as_written.on(self.target.architecture)

    @cached_property
    def rows(self) -> PinnedRows | None:
        """The training rows, or None if there is no data or no tokenizer, or if `lengths` replaces them."""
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
        """Workers that see no GPU, because a plan must neither take a GPU's memory nor wait for it."""
        workers = self.lab.workers
        if not installed_gpus():
            return workers
        return Workers(
            workers.cache,
            environment=workers.environment | {"CUDA_VISIBLE_DEVICES": ""},
            fresh_since=workers.fresh_since,
            stall_seconds=workers.stall_seconds,
            progress=workers.progress,
        )

    @cached_property
    def predictions(self) -> list[Prediction]:
        """The prediction for the worst shape or for `lengths`, then one for the training rows if there are any."""
        recipe = self.lab.recipe
        same_architecture = sorted(
            {card.usable_bytes for card in CARDS if card.architecture == self.target.architecture}
        )
        job = PredictJob(
            label="tracing the recipe",
            run=self.run,
            capacities=[self.target.usable_bytes, *same_architecture],
            rows=self.rows,
            lengths=list(self.lengths) if self.lengths else None,
        )
        over_data = [job.model_copy(update={"in_their_order": True, "label": "tracing the data"})] * bool(self.rows)
        tables = {name: table for name in LIBRARY_TABLES if (table := getattr(recipe, name)) is not None}
        checking = library_tables_job(self.lab, "starting the training stack")
        if checking.tables != tables:
            raise BadInput(f"{recipe.file.name} has a date or a NaN in a library table; quote it if it is text")
        # The jobs run together, because importing the libraries is much of the cost of each.
        together: list[Job[Any]] = [checking, job, *over_data]
        try:
            self.workers.measure_all(together)
        except QloraError:
            if not ((checked := self.workers.cached(checking)) and checked.problems):
                raise
        if problems := self.workers.measure(checking).problems:
            raise BadRecipe(recipe.file.name, problems)
        return self.workers.measure_all([job, *over_data])

    def at_oversized_rank(self) -> Prediction:
        """Predict the run with an adapter as large as the card.

        Data and gradient accumulation are left out, because they could only add memory.
        """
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
            predicted=highest_peak(self.predictions[0].peaks),
            capacity_bytes=self.target.usable_bytes,
            fused_trainer=default_trainer(),
            rows=self.rows,
            every_change=every_change,
            other_cards=other_cards,
        )
        return self.workers.measure(job)

    def grid(self) -> Grid:
        predicted = highest_peak(self.predictions[0].peaks)
        return self.workers.measure(GridJob(label="tracing the grid", run=self.run, predicted=predicted))


def preflight(lab: Lab, fault: Fault | None = None) -> Preflight:
    """Predict the recipe's memory on its target, at the typical shape, at the worst shape and on its data."""
    target = gate_target(lab)
    planner = Planner(lab, target)
    shapes, *over_data = [planner.at_oversized_rank()] if isinstance(fault, OversizedRank) else planner.predictions
    peaks = shapes.peaks_on(target.usable_bytes)
    budgets = [
        _budget("typical", [peak for peak in peaks if peak.step == "typical"]),
        _budget("worst", peaks),
        *(_budget("data", prediction.peaks_on(target.usable_bytes)) for prediction in over_data),
    ]
    context = highest_peak(peaks).tenant_bytes["context"]
    usable = target.nominal_bytes if isinstance(fault, NominalCapacity) else target.usable_bytes - context
    return Preflight(target=target.name, nominal_bytes=target.nominal_bytes, usable_bytes=usable, budgets=budgets)


def predicted_ledger(lab: Lab) -> list[PhasePeak]:
    """Return the predicted peaks to show next to the ledger. The list is empty for a CPU or an untraceable run."""
    try:
        target = gate_target(lab)
        peaks = Planner(lab, target).predictions[0].peaks_on(target.usable_bytes)
    except QloraError:
        return []
    return [PhasePeak(**peak.model_dump(exclude={"tenant_bytes"})) for peak in peaks]


def named_target(recipe: Recipe) -> Card | None:
    """Return the card that `[target]` describes, or None if the table names no card and no capacity.

    A capacity without a card is treated as part of an H200, the card on which predictions were validated.
    """
    target = recipe.target
    if target.usable_bytes is None:
        return None
    if target.card and not target.capacity:
        return target.card
    if card := target.card:
        name = f"{card.model} limited to {target.capacity}"
        return Card(name, target.usable_bytes, target.usable_bytes, card.architecture, count=card.count)
    return Card(f"a card of {target.capacity}", target.usable_bytes, target.usable_bytes, "hopper")


def gate_target(lab: Lab) -> Card:
    """Return the card that the contracts are judged for: the one in `[target]`, or else this machine's."""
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


def _budget(name: str, peaks: Sequence[PredictedPeak]) -> ShapeBudget:
    peak = highest_peak(peaks)
    persistent = sum(size for tenant, size in peak.tenant_bytes.items() if tenant in PERSISTENT)
    temporary = peak.used_bytes - peak.tenant_bytes["context"] - persistent
    return ShapeBudget(name=name, shape=peak.shape, persistent_bytes=persistent, peak_bytes=temporary)
