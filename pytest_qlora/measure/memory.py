"""The memory ledger of a recipe, for its target."""

from pytest_qlora.core.errors import CannotMeasure
from pytest_qlora.core.evidence.memory import MemoryTrace
from pytest_qlora.core.jobs.job import TrainerSpec
from pytest_qlora.core.jobs.memory import MemoryJob, MergeMemoryJob
from pytest_qlora.core.units import format_size
from pytest_qlora.faults import Ballast, Fault, StopAfterLoad
from pytest_qlora.measure.lab import Lab

_SAME_CARD = 0.98
"""Drivers report slightly different totals for one kind of card."""


def target_name(lab: Lab) -> str:
    target = lab.recipe.target
    name = target.gpu or lab.machine.name
    return f"{name} limited to {target.capacity}" if target.capacity else name


def target_capacity(lab: Lab) -> int:
    """The target's usable bytes; CannotMeasure if this machine cannot stand in for it."""
    target, machine = lab.recipe.target, lab.machine
    if target.gpu and machine.kind != "cuda":
        raise CannotMeasure(f"the target is {target.gpu}, and a measurement on a CPU cannot stand in for a GPU")
    if target.card and target.card.count > 1:
        lab.unverified.append(f"memory under DDP: {target.gpu} was measured as one card; only the preflight adds DDP")
    usable = target.usable_bytes or machine.total_bytes
    if machine.total_bytes < usable * _SAME_CARD:
        raise CannotMeasure(
            f"the target has {format_size(usable)}, and {machine.name} with {format_size(machine.total_bytes)} "
            "is too small to stand in for it"
        )
    return min(usable, machine.total_bytes)


def memory_job(lab: Lab, trainer: TrainerSpec, capacity: int, label: str = "measuring memory") -> MemoryJob:
    rows = lab.pinned_training_rows if lab.recipe.data else None
    return MemoryJob(
        label=label,
        model=lab.model,
        trainer=trainer,
        rows=rows,
        validation=lab.pinned_validation_rows,
        capacity_bytes=capacity,
    )


def unpaged(trainer: TrainerSpec) -> TrainerSpec:
    """The same recipe with its optimizer's non-paged twin."""
    optimizer = trainer.training.get("optim", "")
    if not optimizer.startswith("paged_"):
        return trainer
    twin = optimizer.removeprefix("paged_")
    return trainer.with_training(optim={"adamw_32bit": "adamw_torch", "ademamix_32bit": "ademamix"}.get(twin, twin))


def memory_ledger(lab: Lab, fault: Fault | None = None) -> MemoryTrace:
    """The training's ledger, and the merge's row too where the gate is going to merge."""
    recipe, trace = lab.recipe, training_ledger(lab, lab.trainer, fault)
    if "merge" not in recipe.gate.require or recipe.merge.path or trace.out_of_memory or fault == StopAfterLoad():
        return trace
    job = MergeMemoryJob(
        label="measuring the memory of a merge",
        model=lab.model,
        lora=lab.trainer.lora,
        into=recipe.merge.into,
        capacity_bytes=trace.capacity_bytes,
    )
    merging = lab.workers.measure(job)
    return trace.model_copy(update={"peaks": trace.peaks + merging.peaks, "out_of_memory": merging.out_of_memory})


def training_ledger(lab: Lab, trainer: TrainerSpec, fault: Fault | None = None) -> MemoryTrace:
    capacity = target_capacity(lab)
    job = memory_job(lab, trainer, capacity)
    if isinstance(fault, StopAfterLoad):
        job = job.model_copy(update={"stop_after_load": True, "label": "measuring memory (control)"})
    elif isinstance(fault, Ballast):
        # Never with a paged optimizer: managed memory on a full card can hang the GPU.
        job = memory_job(lab, unpaged(trainer), capacity, "measuring memory (control)")
        job = job.model_copy(update={"ballast_leaving_bytes": fault.leaving})
    trace = lab.workers.measure(job)
    if trace.out_of_memory and not isinstance(fault, StopAfterLoad | Ballast) and capacity < lab.machine.total_bytes:
        # The run that died only shows that it needs more. The whole card can show how much.
        uncapped = lab.workers.measure(memory_job(lab, trainer, lab.machine.total_bytes, "measuring the overage"))
        if not uncapped.out_of_memory:
            trace = uncapped.model_copy(update={"out_of_memory": trace.out_of_memory})
    return trace.model_copy(update={"device": lab.machine.name, "target": target_name(lab), "capacity_bytes": capacity})
