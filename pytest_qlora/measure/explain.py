"""Why the ledger is what it is: the base's bytes, the batches' shapes, and paging."""

from pytest_qlora.checks.paging import FEWEST_STEPS
from pytest_qlora.core.errors import NotApplicable
from pytest_qlora.core.evidence.inventory import Holding, Inventory
from pytest_qlora.core.evidence.paging import Paging, Timing, Timings
from pytest_qlora.core.evidence.shapes import Shapes
from pytest_qlora.core.jobs.explain import InventoryJob, PagingJob, ShapesJob
from pytest_qlora.data.model_folder import is_stored_quantized
from pytest_qlora.faults import (
    Fault,
    HalfAByteEach,
    PaddedOutRows,
    StalledOptimizer,
    UndeclaredQuantization,
    UnregisteredWeights,
    Untimed,
)
from pytest_qlora.measure.lab import Lab
from pytest_qlora.measure.memory import target_capacity, training_ledger, unpaged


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
