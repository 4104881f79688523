"""Measures a recipe's ledger, its loaded base, the shapes of its batches and its paged optimizer."""

from pytest_qlora.core.errors import CannotMeasure, NotApplicable
from pytest_qlora.core.units import format_size
from pytest_qlora.data.model_folder import is_stored_quantized
from pytest_qlora.lab.faults import Fault
from pytest_qlora.lab.jobs import TrainerSpec
from pytest_qlora.lab.lab import Lab
from pytest_qlora.subjects.memory.checks import MIN_TIMED_STEPS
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

_CAPACITY_TOLERANCE = 0.98
"""A card with this share of the target's bytes is large enough, since drivers report slightly different totals."""


def memory_ledger(lab: Lab, fault: Fault | None = None) -> MemoryTrace:
    """Measure the ledger of training. Add a merge phase if the gate is going to merge the adapter."""
    recipe, trace = lab.recipe, _training_ledger(lab, lab.trainer, fault)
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


def inventory(lab: Lab, fault: Fault | None = None) -> Inventory:
    """Load the base, and list the tensors that it holds."""
    if is_stored_quantized(lab.base_folder):
        raise NotApplicable("the base is stored quantized, so its own config sets the quantization, not the recipe")
    model = lab.model
    job = InventoryJob(
        label="listing the base's tensors", model=model, trainer=None if lab.recipe.lora is None else lab.trainer
    )
    if isinstance(fault, UndeclaredQuantization):
        declared = model.quantization or {}
        other = "fp4" if declared.get("bnb_4bit_quant_type") == "nf4" else "nf4"
        changed = declared | {"load_in_4bit": True, "load_in_8bit": False, "bnb_4bit_quant_type": other}
        job = job.model_copy(update={"loaded_as": model.model_copy(update={"quantization": changed})})
    elif isinstance(fault, UnregisteredWeights):
        job = job.model_copy(update={"unregistered_weights": True})
    found = lab.workers.measure(job)
    if not isinstance(fault, HalfAByteEach):
        return found
    parameters = sum(held.elements for held in found.holdings if held.kind in ("packed weights", "unquantized"))
    estimate = Holding(kind="estimate", name="parameters / 2", elements=parameters, size_bytes=parameters // 2)
    return found.model_copy(update={"holdings": [estimate]})


def activation_shapes(lab: Lab, fault: Fault | None = None) -> Shapes:
    job = ShapesJob(
        label="measuring batch shapes",
        model=lab.model,
        trainer=_unpaged(lab.trainer),
        rows=lab.pinned_training_rows,
        early_steps=lab.recipe.probe.steps,
        pad_short_rows=isinstance(fault, PaddedOutRows),
    )
    return lab.workers.measure(job)


def paging(lab: Lab, fault: Fault | None = None) -> Paging:
    """Measure the step times and peak memory of the recipe's paged optimizer, and of its non-paged twin."""
    twin = _unpaged(lab.trainer)
    if twin == lab.trainer:
        raise NotApplicable("the recipe's optimizer is not a paged one")
    target_capacity(lab)  # This raises if the target's GPU is missing, which must never count as "not applicable".
    if lab.machine.kind != "cuda":
        raise NotApplicable("the target is a CPU, where nothing is paged")
    timings = _timings(lab, twin.training["optim"], fault)
    with_paging, without = _training_ledger(lab, lab.trainer), _training_ledger(lab, twin)
    return Paging(
        **dict(timings),
        paged_device_bytes=with_paging.needed_bytes,
        twin_device_bytes=without.needed_bytes,
        twin_fits=without.out_of_memory is None and without.needed_bytes <= without.capacity_bytes,
    )


def target_name(lab: Lab) -> str:
    target = lab.recipe.target
    name = target.gpu or lab.machine.name
    return f"{name} limited to {target.capacity}" if target.capacity else name


def target_capacity(lab: Lab) -> int:
    """Return the target's usable bytes. Raise CannotMeasure if this machine is too small, or lacks the GPU it needs."""
    target, machine = lab.recipe.target, lab.machine
    if target.gpu and machine.kind != "cuda":
        raise CannotMeasure(f"the target is {target.gpu}, and a measurement on a CPU cannot stand in for a GPU")
    if target.card and target.card.count > 1:
        lab.unverified.append(f"memory under DDP: {target.gpu} was measured as one card; only the preflight adds DDP")
    usable = target.usable_bytes or machine.total_bytes
    if machine.total_bytes < usable * _CAPACITY_TOLERANCE:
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


def _training_ledger(lab: Lab, trainer: TrainerSpec, fault: Fault | None = None) -> MemoryTrace:
    capacity = target_capacity(lab)
    job = memory_job(lab, trainer, capacity)
    if isinstance(fault, StopAfterLoad):
        job = job.model_copy(update={"stop_after_load": True, "label": "measuring memory (control)"})
    elif isinstance(fault, Ballast):
        # Ballast is never used with a paged optimizer, because managed memory on a full card can hang the GPU.
        job = memory_job(lab, _unpaged(trainer), capacity, "measuring memory (control)")
        job = job.model_copy(update={"ballast_leaving_bytes": fault.leaving})
    trace = lab.workers.measure(job)
    if trace.out_of_memory and not isinstance(fault, StopAfterLoad | Ballast) and capacity < lab.machine.total_bytes:
        # The capped run shows only that more memory is needed. A run on the whole card shows how much more.
        uncapped = lab.workers.measure(memory_job(lab, trainer, lab.machine.total_bytes, "measuring the overage"))
        if not uncapped.out_of_memory:
            trace = uncapped.model_copy(update={"out_of_memory": trace.out_of_memory})
    return trace.model_copy(update={"device": lab.machine.name, "target": target_name(lab), "capacity_bytes": capacity})


def _unpaged(trainer: TrainerSpec) -> TrainerSpec:
    """Return the trainer with its optimizer replaced by the same one without paging."""
    optimizer = trainer.training.get("optim", "")
    if not optimizer.startswith("paged_"):
        return trainer
    twin = optimizer.removeprefix("paged_")
    return trainer.with_training(optim={"adamw_32bit": "adamw_torch", "ademamix_32bit": "ademamix"}.get(twin, twin))


def _timings(lab: Lab, twin: str, fault: Fault | None) -> Timings:
    if isinstance(fault, Untimed):  # The only evidence left is the two ledgers, which say nothing about speed.
        paged = lab.trainer.training["optim"]
        return Timings(paged=Timing(optimizer=paged, step_seconds=[]), twin=Timing(optimizer=twin, step_seconds=[]))
    job = PagingJob(
        label="timing the paged optimizer",
        model=lab.model,
        trainer=lab.trainer,
        rows=lab.pinned_training_rows if lab.recipe.data else None,
        twin=twin,
        steps=MIN_TIMED_STEPS,
        stall=isinstance(fault, StalledOptimizer),
    )
    return lab.workers.measure(job)
