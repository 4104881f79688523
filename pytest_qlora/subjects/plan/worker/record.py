"""One traced run: load, attach, train, evaluate and save."""

import contextlib
import io
import logging
import warnings
from collections.abc import Callable, Iterator
from typing import Any

import torch

from pytest_qlora.lab.jobs import TrainerSpec
from pytest_qlora.lab.worker.load import stand_in_tokenizer
from pytest_qlora.subjects.memory.evidence import Phase, Shape, Step
from pytest_qlora.subjects.memory.worker.window import Observer
from pytest_qlora.subjects.plan.evidence import PlannedRun, Tenant
from pytest_qlora.subjects.plan.worker.checkpoint import checkpoint_layout, load_without_files, staged
from pytest_qlora.subjects.plan.worker.cuda import pretending_cuda
from pytest_qlora.subjects.plan.worker.refusals import refuse_untraceable, refusing_failures
from pytest_qlora.subjects.plan.worker.trace import PhaseStart, Trace
from pytest_qlora.subjects.plan.worker.tracer import Tracer

Window = Callable[[TrainerSpec, Any, Any, Observer], None]
"""Runs the trainer, given its spec, the loaded base and a tokenizer."""

_TENANT_OF_NEWCOMERS: dict[Phase, Tenant] = {"attach": "weights", "optimizer": "optimizer"}
_NOT_ON_A_CPU = ("tf32", "dataloader_prefetch_factor", "dataloader_persistent_workers")


def record(run: PlannedRun, window: Window, layers: int | None = None) -> Trace:
    """`layers` cuts the model short."""
    refuse_untraceable(run)
    training = {key: value for key, value in run.trainer.training.items() if key not in _NOT_ON_A_CPU}
    training |= {"use_cpu": True, "dataloader_pin_memory": False, "dataloader_num_workers": 0}
    trainer = run.trainer.model_copy(update={"training": training})
    tracer = Tracer(run.architecture, run.processes)
    with _quietly(), refusing_failures(run), staged(run.model, layers) as base:
        layout = checkpoint_layout(base)
        with pretending_cuda(tracer), tracer:
            model = load_without_files(base, layout, _OnTheHost)
            window(trainer, model, stand_in_tokenizer(), _Marker(tracer, model))
            return tracer.finish()


@contextlib.contextmanager
def _quietly() -> Iterator[None]:
    """The libraries' losses, progress and advice are about a run that is not real."""
    logging.disable(logging.WARNING)
    try:
        with (
            warnings.catch_warnings(action="ignore"),
            contextlib.redirect_stdout(io.StringIO()),
            contextlib.redirect_stderr(io.StringIO()),
        ):
            yield
    finally:
        logging.disable(logging.NOTSET)


class _OnTheHost:
    """A checkpoint's tensor, which takes no room until it is moved to the device."""

    def __init__(self, shape: tuple[int, ...], dtype: Any) -> None:
        self._shape, self._dtype = shape, dtype

    def to(self, device: Any, dtype: Any) -> Any:
        return torch.empty(self._shape, dtype=dtype or self._dtype)


class _Marker:
    def __init__(self, tracer: Tracer, model: Any) -> None:
        self._tracer, self._model = tracer, model
        self._trainable: list[Any] = []

    def enter(self, phase: Phase, step: Step | None = None, shape: Shape | None = None) -> None:
        tracer = self._tracer
        tracer.trace.events.append(PhaseStart(phase, step, shape))
        tracer.tenant = _TENANT_OF_NEWCOMERS.get(phase, "activations")
        if phase == "forward" and not self._trainable:
            self._trainable = [parameter for parameter in self._model.parameters() if parameter.requires_grad]
            tracer.trace.trainable_parameters = sum(parameter.numel() for parameter in self._trainable)
            for parameter in self._trainable:
                tracer.arrive(parameter)
                tracer.assign(parameter, "adapters")
        if phase == "optimizer":
            for parameter in self._trainable:
                if parameter.grad is not None:
                    tracer.assign(parameter.grad, "gradients")
