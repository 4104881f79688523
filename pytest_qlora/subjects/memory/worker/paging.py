"""Times a paged optimizer against its twin, which is the same optimizer without paging."""

import copy
import tempfile
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from statistics import median
from typing import Any

import psutil
import torch
from transformers.training_args import OptimizerNames

from pytest_qlora.core.errors import CannotMeasure
from pytest_qlora.lab.worker import progress
from pytest_qlora.lab.worker.load import load_base
from pytest_qlora.lab.worker.trainer import BRIEF, build_trainer, tokenizer_and_lengths
from pytest_qlora.subjects.memory.evidence import PagingJob, Timing, Timings
from pytest_qlora.subjects.memory.worker.meters import CudaMeter
from pytest_qlora.subjects.memory.worker.window import (
    Pass,
    inside_training,
    synthetic_rows,
    typical_lengths,
    worst_shape,
)

_STEPS_PER_PASS = 5
"""The number of optimizer steps for each forward and backward pass.

A pass costs both optimizers the same, so it need not be repeated for every step. A fifth of the steps still follow a
pass, which is enough for the 95th percentile to show the cost of the state that it evicts. The number is odd so that
the two optimizers take turns to follow the pass.
"""
_STALL_EVERY = 8


def time_optimizers(job: PagingJob) -> Timings:
    # With a learning rate of zero the weights never change, so every step does the same work.
    spec = job.trainer.with_training(**BRIEF, eval_on_start=False, learning_rate=0.0)
    meter = CudaMeter()
    try:
        model = load_base(job.model)
        tokenizer, lengths = tokenizer_and_lengths(job.model, spec, job.rows)
        typical = typical_lengths(spec, worst_shape(spec, model.config), lengths)
        with tempfile.TemporaryDirectory() as output:
            trainer = build_trainer(spec, model, tokenizer, synthetic_rows(typical, model.config), None, Path(output))
            meter.limit(meter.room_beside_paged_state(trainer))
            return inside_training(trainer, lambda one_pass: _interleave(job, trainer, typical, one_pass))
    except torch.OutOfMemoryError:
        # Timing on an overfull card is never tried, because managed memory can then hang the GPU.
        raise CannotMeasure("this card has too little free memory for both optimizers' state") from None


def _interleave(job: PagingJob, trainer: Any, lengths: Sequence[int], one_pass: Pass) -> Timings:
    """Step both optimizers on the gradients of the latest pass, taking turns to go first.

    Each step's time includes the median pass, not its own. Otherwise a few slow passes would dominate the high
    percentiles of both optimizers, and hide a stall in one of them.
    """
    one_pass(lengths)
    args = copy.copy(trainer.args)
    args.optim = OptimizerNames(job.twin)
    kind, options = trainer.get_optimizer_cls_and_kwargs(args, trainer.model)
    twin = _TimedOptimizer(job.twin, kind([p for p in trainer.model.parameters() if p.requires_grad], **options))
    paged = _TimedOptimizer(trainer.args.optim.value, getattr(trainer.optimizer, "optimizer", trainer.optimizer))
    passes: list[float] = []
    for step in range(job.steps):
        progress.report(step, job.steps)
        if step % _STEPS_PER_PASS == 0:
            trainer.model.zero_grad()
            start = time.perf_counter()
            one_pass(lengths)
            torch.cuda.synchronize()
            passes.append((time.perf_counter() - start) * trainer.args.gradient_accumulation_steps)
        for optimizer in (paged, twin) if step % 2 else (twin, paged):
            stalls = job.stall and optimizer is paged and step % _STALL_EVERY == 0
            optimizer.step(median(passes) if stalls else 0)
    return Timings(paged=paged.timing(median(passes)), twin=twin.timing(median(passes)))


class _TimedOptimizer:
    def __init__(self, name: str, optimizer: Any) -> None:
        self.name, self.optimizer = name, optimizer
        self.seconds: list[float] = []
        self.retries = self.synchronizations = 0
        self.stalled = 0.0
        resident = psutil.Process().memory_info().rss
        optimizer.step()  # The first step creates the state.
        torch.cuda.synchronize()
        self.host_bytes = max(0, psutil.Process().memory_info().rss - resident)

    @contextmanager
    def _counting_stalls(self) -> Iterator[None]:
        """Count and time the calls of `torch.cuda.synchronize` in this block."""
        wait = torch.cuda.synchronize

        def counted(*args: Any) -> None:
            start = time.perf_counter()
            wait(*args)
            self.synchronizations, self.stalled = self.synchronizations + 1, self.stalled + time.perf_counter() - start

        torch.cuda.synchronize = counted
        try:
            yield
        finally:
            torch.cuda.synchronize = wait

    def step(self, stall_seconds: float) -> None:
        """Time one step. A nonzero `stall_seconds` plants a pause of that long plus the step's own time."""
        retries, start = torch.cuda.memory_stats()["num_alloc_retries"], time.perf_counter()
        with self._counting_stalls():
            self.optimizer.step()
            if stall_seconds:
                time.sleep(stall_seconds + time.perf_counter() - start)
        torch.cuda.synchronize()
        self.seconds.append(time.perf_counter() - start)
        self.retries += torch.cuda.memory_stats()["num_alloc_retries"] - retries

    def timing(self, passes_seconds: float) -> Timing:
        state = {id(t): t for held in self.optimizer.state.values() for t in held.values() if torch.is_tensor(t)}
        return Timing(
            optimizer=self.name,
            step_seconds=[passes_seconds + seconds for seconds in self.seconds],
            allocator_retries=self.retries,
            synchronizations=self.synchronizations,
            stalled_seconds=self.stalled,
            host_bytes=self.host_bytes,
            state_bytes=sum(tensor.nbytes for tensor in state.values()),
            pageable_bytes=sum(tensor.nbytes for tensor in state.values() if getattr(tensor, "is_paged", False)),
        )
