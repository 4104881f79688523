"""The jobs that measure the ledger of training and of a merge."""

import itertools
import re
import tempfile
import time
from collections import defaultdict
from collections.abc import Callable
from pathlib import Path
from statistics import fmean
from typing import Any

import torch
from peft import get_peft_model_state_dict
from safetensors.torch import save_file

from pytest_qlora.core.defaults import total_steps
from pytest_qlora.core.errors import CannotMeasure
from pytest_qlora.core.integrity import Pinned
from pytest_qlora.core.units import MiB, format_size, parse_size
from pytest_qlora.data.adapter_files import WEIGHTS
from pytest_qlora.lab.worker import progress
from pytest_qlora.lab.worker.load import load_base, load_config, weightless_adapted_model
from pytest_qlora.lab.worker.trainer import tokenizer_and_lengths
from pytest_qlora.subjects.memory.evidence import (
    MemoryJob,
    MemoryTrace,
    MergeMemoryJob,
    OutOfMemory,
    Pace,
    Phase,
    PhasePeak,
    Shape,
    Step,
)
from pytest_qlora.subjects.memory.worker.meters import CudaMeter, Meter, meter_for
from pytest_qlora.subjects.memory.worker.window import run_window, standard_schedule, typical_lengths, worst_shape
from pytest_qlora.subjects.merge.evidence import MergeJob
from pytest_qlora.subjects.merge.worker.merge import merge

_EXPECTED_PHASES = 20
"""Roughly how many rows a complete ledger has. It is used only to report progress."""


def measure(job: MemoryJob) -> MemoryTrace:
    ledger = _Ledger(meter_for(job.model.device), job.capacity_bytes, "load")
    worst = worst_shape(job.trainer, load_config(job.model))
    trace = _record(
        ledger, worst, lambda: _load_and_train(job, worst, ledger), ballast=job.ballast_leaving_bytes is not None
    )
    return trace.model_copy(update={"pace": _pace(job, worst, ledger), "evaluation_keeps_logits": ledger.keeps_logits})


def measure_merge(job: MergeMemoryJob) -> MemoryTrace:
    with tempfile.TemporaryDirectory() as scratch:
        adapter = Pinned(path=Path(scratch, "adapter"), digest="")
        _save_blank_adapter(job, adapter.path)
        merge_job = MergeJob(
            model=job.model, adapter=adapter, into=job.into, dtype=None, output=Path(scratch, "merged")
        )
        ledger = _Ledger(meter_for(job.model.device), job.capacity_bytes, "merge")
        return _record(ledger, Shape(rows=0, length=0), lambda: merge(merge_job))


class _Ledger:
    """An observer that keeps the highest reading, and the time taken, for each phase of each step."""

    def __init__(self, meter: Meter, capacity: int, first: Phase) -> None:
        self.meter, self.capacity = meter, capacity
        self.peaks: dict[tuple[Phase, Step | None], PhasePeak] = {}
        self.seconds: dict[tuple[Phase, Step | None], float] = defaultdict(float)
        self.lengths: list[int] = []
        self.keeps_logits = False
        self._now: tuple[Phase, Step | None, Shape | None] = (first, None, None)
        self._since = time.perf_counter()
        meter.peaks()
        meter.limit(capacity)

    def reading(self) -> PhasePeak:
        phase, step, shape = self._now
        allocated, reserved, outside, host = self.meter.peaks()
        return PhasePeak(
            phase=phase,
            step=step,
            shape=shape,
            allocated_bytes=allocated,
            reserved_bytes=reserved,
            outside_bytes=outside,
            host_bytes=host,
        )

    def close_phase(self) -> None:
        new = self.reading()
        old = self.peaks.get((new.phase, new.step), new)
        sizes = ("allocated_bytes", "reserved_bytes", "outside_bytes", "host_bytes")
        highest = {size: max(getattr(old, size), getattr(new, size)) for size in sizes}
        self.peaks[new.phase, new.step] = max(old, new, key=lambda p: p.allocated_bytes).model_copy(update=highest)
        self.seconds[new.phase, new.step] += time.perf_counter() - self._since

    def enter(self, phase: Phase, step: Step | None = None, shape: Shape | None = None) -> None:
        self.close_phase()
        self.meter.limit(self.capacity)  # The CUDA context grows as kernels load, which leaves less for the allocator.
        progress.report(min(len(self.peaks), _EXPECTED_PHASES), _EXPECTED_PHASES)
        self._now, self._since = (phase, step, shape), time.perf_counter()

    def built(self, trainer: Any) -> None:
        """Note whether evaluation will keep logits, and lower the capacity to leave room for paged state."""
        self.keeps_logits = bool(trainer.compute_metrics) and not trainer.preprocess_logits_for_metrics
        if isinstance(self.meter, CudaMeter):
            self.capacity = min(self.capacity, self.meter.room_beside_paged_state(trainer))


def _save_blank_adapter(job: MergeMemoryJob, folder: Path) -> None:
    model = weightless_adapted_model(job.model, job.lora | {"init_lora_weights": True})
    shapes = get_peft_model_state_dict(model, save_embedding_layers=False)
    model.peft_config["default"].save_pretrained(folder)
    save_file({name: torch.zeros(tensor.shape) for name, tensor in shapes.items()}, folder / WEIGHTS)


def _record(ledger: _Ledger, worst: Shape, work: Callable[[], object], *, ballast: bool = False) -> MemoryTrace:
    """Run `work` and return its ledger. Running out of memory is recorded, unless other processes caused it."""
    capacity, died = ledger.capacity, None
    try:
        with ledger.meter.counting():
            work()
        ledger.close_phase()
    except RuntimeError as error:
        if not re.search(r"out of memory|CUBLAS_STATUS_ALLOC_FAILED|can't allocate memory", str(error)):
            raise
        died = OutOfMemory(during=ledger.reading(), requested_bytes=_requested_bytes(str(error)))
    others = ledger.meter.others()
    if died and others > 64 * MiB and not ballast and torch.cuda.mem_get_info()[1] - others < capacity:
        raise CannotMeasure(f"ran out of memory while other processes held {format_size(others)} of the card")
    return MemoryTrace(
        device="",
        target="",
        capacity_bytes=capacity,
        worst_shape=worst,
        peaks=list(ledger.peaks.values()),
        out_of_memory=died,
        other_processes_bytes=others,
    )


def _load_and_train(job: MemoryJob, worst: Shape, ledger: _Ledger) -> None:
    model = load_base(job.model)
    ledger.meter.loaded(model)
    if job.stop_after_load:
        return
    if job.ballast_leaving_bytes is not None:
        ledger.enter("attach")
        ledger.meter.fill(job.capacity_bytes - job.ballast_leaving_bytes)
    tokenizer, ledger.lengths = tokenizer_and_lengths(job.model, job.trainer, job.rows)
    sample = tokenizer_and_lengths(job.model, job.trainer, job.validation)[1] if job.validation else []
    validation = list(itertools.islice(itertools.cycle(sample), len(job.validation.read()))) if job.validation else []
    schedule = standard_schedule(job.trainer, worst, ledger.lengths)
    run_window(job.trainer, model, tokenizer, schedule, ledger, ledger.built, validation)


def _pace(job: MemoryJob, worst: Shape, ledger: _Ledger) -> Pace | None:
    """Estimate the speed of training from the typical step, or return None if the run stopped early.

    The measured step has at most two micro-batches, so their time is scaled up to the recipe's accumulation.
    """
    if ("optimizer", "worst") not in ledger.seconds:
        return None
    training = job.trainer.training
    accumulation = training.get("gradient_accumulation_steps", 1)
    passes = (ledger.seconds["forward", "typical"] + ledger.seconds["backward", "typical"]) / min(accumulation, 2)
    rows: float = len(job.rows.read()) if job.rows else 0
    if training.get("packing") and ledger.lengths:
        rows *= fmean(min(length, worst.length) for length in ledger.lengths) / worst.length
    return Pace(
        step_seconds=passes * accumulation + ledger.seconds["optimizer", "typical"],
        step_tokens=sum(typical_lengths(job.trainer, worst, ledger.lengths)) * accumulation,
        total_steps=total_steps(training, rows),
    )


def _requested_bytes(message: str) -> int:
    found = re.search(r"[Tt]ried to allocate ([\d.]+) (\w+)", message)
    return parse_size(found[1] + found[2].replace("bytes", "B")) if found else 0
