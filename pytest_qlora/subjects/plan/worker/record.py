"""Records the trace of one run: load, attach, train, evaluate and save."""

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
from pytest_qlora.subjects.plan.worker.patches import pretending_cuda
from pytest_qlora.subjects.plan.worker.trace import PhaseStart, Trace
from pytest_qlora.subjects.plan.worker.tracer import Tracer
from pytest_qlora.subjects.plan.worker.untraceable import explaining_failures, refuse_untraceable
from pytest_qlora.subjects.plan.worker.weightless_base import config_only_base, load_without_files, weights_layout

Window = Callable[[TrainerSpec, Any, Any, Observer], None]
"""A function that runs the trainer briefly, given its spec, the loaded base, a tokenizer and an observer of phases."""

_TENANT_BY_PHASE: dict[Phase, Tenant] = {"attach": "weights", "optimizer": "optimizer"}
"""The tenant of a phase's new allocations. In the other phases they are activations."""
_DROPPED_SETTINGS = ("tf32", "dataloader_prefetch_factor", "dataloader_persistent_workers")
"""Training arguments that are invalid on a CPU or without data loader workers."""


def record(run: PlannedRun, window: Window, layers: int | None = None) -> Trace:
    """Trace `window` on the run's base. If `layers` is given, the base is cut down to that many layers."""
    refuse_untraceable(run)
    training = {key: value for key, value in run.trainer.training.items() if key not in _DROPPED_SETTINGS}
    training |= {"use_cpu": True, "dataloader_pin_memory": False, "dataloader_num_workers": 0}
    trainer = run.trainer.model_copy(update={"training": training})
    tracer = Tracer(run.architecture, run.processes)
    with _quietly(), explaining_failures(run), config_only_base(run.model, layers) as base:
        layout = weights_layout(base)
        with pretending_cuda(tracer), tracer:
            model = load_without_files(base, layout, _HostTensor)
            window(trainer, model, stand_in_tokenizer(), _PhaseMarker(tracer, model))
            return tracer.finish()


@contextlib.contextmanager
def _quietly() -> Iterator[None]:
    """Hide the libraries' logs, progress bars and warnings, which describe a run that is not real."""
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


class _HostTensor:
    """A tensor from a weights file. It takes no memory on the card until the loader moves it there."""

    def __init__(self, shape: tuple[int, ...], dtype: Any) -> None:
        self._shape, self._dtype = shape, dtype

    def to(self, device: Any, dtype: Any) -> Any:
        return torch.empty(self._shape, dtype=dtype or self._dtype)


class _PhaseMarker:
    """An observer that marks each phase in the trace, and charges adapters and gradients to their tenants."""

    def __init__(self, tracer: Tracer, model: Any) -> None:
        self._tracer, self._model = tracer, model
        self._trainable: list[Any] = []

    def enter(self, phase: Phase, step: Step | None = None, shape: Shape | None = None) -> None:
        tracer = self._tracer
        tracer.trace.events.append(PhaseStart(phase, step, shape))
        tracer.tenant = _TENANT_BY_PHASE.get(phase, "activations")
        if phase == "forward" and not self._trainable:
            self._trainable = [parameter for parameter in self._model.parameters() if parameter.requires_grad]
            tracer.trace.trainable_parameters = sum(parameter.numel() for parameter in self._trainable)
            for parameter in self._trainable:
                tracer.move_to_device(parameter)
                tracer.assign(parameter, "adapters")
        if phase == "optimizer":
            for parameter in self._trainable:
                if parameter.grad is not None:
                    tracer.assign(parameter.grad, "gradients")
