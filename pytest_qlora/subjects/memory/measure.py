"""Measuring a recipe's memory ledger, and what explains it: the base's bytes, the batches' shapes and paging."""

from pytest_qlora.core.errors import CannotMeasure, NotApplicable
from pytest_qlora.core.units import format_size
from pytest_qlora.data.model_folder import is_stored_quantized
from pytest_qlora.lab.faults import Fault
from pytest_qlora.lab.jobs import TrainerSpec
from pytest_qlora.lab.lab import Lab
from pytest_qlora.subjects.memory.checks import FEWEST_STEPS
from pytest_qlora.subjects.memory.evidence import (
    Holding,
    Inventory,
    InventoryJob,
    MemoryJob,
    MemoryTrace,
    MergeMemoryJob,
    Paging,
    PagingJob,
    Shapes,
    ShapesJob,
    Timing,
    Timings,
)
from pytest_qlora.subjects.memory.faults import (
    Ballast,
    HalfAByteEach,
    PaddedOutRows,
    StalledOptimizer,
    StopAfterLoad,
    UndeclaredQuantization,
    UnregisteredWeights,
    Untimed,
)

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


def inventory(lab: Lab, fault: Fault | None = None) -> Inventory:
    if is_stored_quantized(lab.base_folder):
        raise NotApplicable("the base is stored quantized, so its own config decides how, and not the recipe")
    model = lab.model
    job = InventoryJob(label="walking the base", model=model, trainer=None if lab.recipe.lora is None else lab.trainer)
    if isinstance(fault, UndeclaredQuantization):
        declared = model.quantization or {}
        other = "fp4" if declared.get("bnb_4bit_quant_type") == "nf4" else "nf4"
        changed = declared | {"load_in_4bit": True, "load_in_8bit": False, "bnb_4bit_quant_type": other}
        job = job.model_copy(update={"loaded_as": model.model_copy(update={"quantization": changed})})
    elif isinstance(fault, UnregisteredWeights):
        job = job.model_copy(update={"unregistered_weights": True})
    walked = lab.workers.measure(job)
    if not isinstance(fault, HalfAByteEach):
        return walked
    parameters = sum(held.elements for held in walked.holdings if held.kind in ("packed weights", "unquantized"))
    estimate = Holding(kind="estimate", name="parameters / 2", elements=parameters, size_bytes=parameters // 2)
    return walked.model_copy(update={"holdings": [estimate]})


def activation_shapes(lab: Lab, fault: Fault | None = None) -> Shapes:
    job = ShapesJob(
        label="measuring batch shapes",
        model=lab.model,
        trainer=unpaged(lab.trainer),
        rows=lab.pinned_training_rows,
        early_steps=lab.recipe.probe.steps,
        pad_short_rows=isinstance(fault, PaddedOutRows),
    )
    return lab.workers.measure(job)


def paging(lab: Lab, fault: Fault | None = None) -> Paging:
    twin = unpaged(lab.trainer)
    if twin == lab.trainer:
        raise NotApplicable("the recipe's optimizer is not a paged one")
    target_capacity(lab)  # A missing GPU is never "not applicable".
    if lab.machine.kind != "cuda":
        raise NotApplicable("the target is a CPU, where nothing is paged")
    timings = _timings(lab, twin.training["optim"], fault)
    with_paging, without = training_ledger(lab, lab.trainer), training_ledger(lab, twin)
    return Paging(
        **dict(timings),
        paged_device_bytes=with_paging.needed_bytes,
        twin_device_bytes=without.needed_bytes,
        twin_fits=without.out_of_memory is None and without.needed_bytes <= without.capacity_bytes,
    )


def _timings(lab: Lab, twin: str, fault: Fault | None) -> Timings:
    if isinstance(fault, Untimed):  # That leaves the ledgers, which only show that neither ran out of memory.
        paged = lab.trainer.training["optim"]
        return Timings(paged=Timing(optimizer=paged, step_seconds=[]), twin=Timing(optimizer=twin, step_seconds=[]))
    job = PagingJob(
        label="timing the paged optimizer",
        model=lab.model,
        trainer=lab.trainer,
        rows=lab.pinned_training_rows if lab.recipe.data else None,
        twin=twin,
        steps=FEWEST_STEPS,
        stall=isinstance(fault, StalledOptimizer),
    )
    return lab.workers.measure(job)
