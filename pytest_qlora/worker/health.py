"""A few steps through the user's trainer, watched from inside."""

import functools
import tempfile
import time
from collections import defaultdict
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch
from transformers import TrainerCallback

from pytest_qlora.core.evidence.runs import Change, LoggedStep, RunHistory
from pytest_qlora.core.jobs.training import HealthJob
from pytest_qlora.data.adapter_files import OFF_THE_TEXT_PATH
from pytest_qlora.worker import progress
from pytest_qlora.worker.fresh import fresh_trainer, insist_on_rows

_MATRICES = (".lora_A", ".lora_B", ".lora_embedding_")


def run_briefly(job: HealthJob) -> RunHistory:
    with tempfile.TemporaryDirectory() as scratch:
        validation = job.validation.read() if job.validation else None
        trainer = fresh_trainer(job.model, job.trainer, job.rows.read(), Path(scratch), validation)
        insist_on_rows(trainer)
        modules = _lora_modules(trainer.model)
        _plant(job.plant, trainer, modules)
        # A control is there for one finding, and skips the passes that only others need.
        watch = _Watch(trainer, modules, compares=job.plant is None)
        trainer.add_callback(watch)
        trainer.training_step = functools.partial(watch.training_step, step := trainer.training_step)
        validates = bool(validation) and bool(trainer.eval_dataset)
        before = trainer.evaluate().get("eval_loss") if validates else None
        trained = [parameter for parameter in trainer.model.parameters() if parameter.requires_grad]
        initial = [parameter.detach().to("cpu", copy=True) for parameter in trained]
        trainer.train()
        trainer.training_step = step

        moves = (new.detach().cpu().float() - old.float() for new, old in zip(trained, initial, strict=True))
        return RunHistory(
            origin="brief run",
            steps=watch.steps,
            validation_losses={} if before is None else {0: before, len(watch.steps): trainer.evaluate()["eval_loss"]},
            max_grad_norm=trainer.args.max_grad_norm or 0,
            finite_weights=all(bool(parameter.isfinite().all()) for parameter in trained),
            lora_modules=len(modules),
            modules_without_gradient=sorted(watch.without_gradient),
            largest_update=max((float(move.abs().max()) for move in moves), default=0),
            first_batch_loss=watch.first_batch_loss(),
            accumulated_loss=_accumulated(trainer, watch.first_batch) if job.plant in (None, "unscaled loss") else None,
        )


def _lora_modules(model: Any) -> dict[str, list[Any]]:
    modules = defaultdict(list)
    for name, parameter in model.named_parameters():
        for matrix in (matrix for matrix in _MATRICES if matrix in name):
            modules[name.partition(matrix)[0].removeprefix("base_model.model.")].append(parameter)
    return modules


def _busy_seconds() -> float:
    """A clock that stops while this thread waits for a core, so that other programs do not look like a slowdown."""
    waited = 0.0
    with suppress(OSError, ValueError, IndexError):
        waited = int(Path("/proc/thread-self/schedstat").read_text().split()[1]) / 1e9
    return time.perf_counter() - waited


class _Watch(TrainerCallback):
    """Takes each loss from the training step itself, before Trainer's filter can turn a NaN into 0."""

    def __init__(self, trainer: Any, modules: dict[str, list[Any]], *, compares: bool) -> None:
        self.trainer, self.compares = trainer, compares
        self.without_gradient = dict(modules)
        self.steps: list[LoggedStep] = []
        self.first_batch: dict[str, Any] = {}
        self._before: float | None = None
        self._loss, self._tokens, self._started = 0.0, 0, 0.0

    def training_step(self, call: Callable[..., Any], model: Any, inputs: Any, *args: Any, **kwargs: Any) -> Any:
        if not self.first_batch:
            self.first_batch = dict(inputs)
            self._before = self._first_loss() if self.compares else None
        self._tokens += inputs["input_ids"].numel()
        loss = call(model, inputs, *args, **kwargs)
        self._loss += float(loss)
        return loss

    @torch.no_grad()
    def _first_loss(self) -> float:
        trainer = self.trainer
        trainer.model.eval()
        return float(trainer.compute_loss(trainer.model, trainer._prepare_inputs(dict(self.first_batch))))

    def first_batch_loss(self) -> Change | None:
        return None if self._before is None else Change(before=self._before, after=self._first_loss())

    def on_step_begin(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        self._loss, self._tokens, self._started = 0.0, 0, _busy_seconds()

    def on_pre_optimizer_step(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        for name, parameters in list(self.without_gradient.items()):
            if any(parameter.grad is not None and bool(parameter.grad.any()) for parameter in parameters):
                del self.without_gradient[name]

    def on_step_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        seconds = _busy_seconds() - self._started
        self.steps.append(LoggedStep(step=state.global_step, loss=self._loss, seconds=seconds, tokens=self._tokens))
        control.should_log = True
        progress.report(state.global_step, state.max_steps)

    def on_log(self, args: Any, state: Any, control: Any, logs: Any = None, **_: Any) -> None:
        if self.steps and "loss" in (logs or {}):
            logged = {key: float(logs[key]) for key in ("grad_norm", "learning_rate") if logs.get(key) is not None}
            self.steps[-1] = self.steps[-1].model_copy(update=logged)


def _accumulated(trainer: Any, batch: dict[str, Any]) -> Change:
    """The same batch twice has the same mean loss, and needs no more memory than the recipe does."""
    losses = []
    for times in (1, 2):
        trainer.args.gradient_accumulation_steps = trainer.current_gradient_accumulation_steps = times
        batches, items = trainer.get_batch_samples(
            iter([dict(batch) for _ in range(times)]), times, trainer.args.device
        )
        # With one seed the two halves are the same, so one of them is run.
        torch.manual_seed(0)
        losses.append(times * float(trainer.training_step(trainer.model, batches[0], items)))
        trainer.model.zero_grad()
    return Change(before=losses[0], after=losses[1])


def _plant(fault: str | None, trainer: Any, modules: dict[str, list[Any]]) -> None:
    if fault == "nan":
        trainer.model.get_input_embeddings().register_forward_hook(
            lambda _, __, output: output * float("nan") if trainer.state.global_step else output
        )
    elif fault == "dead module" and modules:
        for parameter in modules[
            min(modules, key=lambda name: bool(".experts." in name or OFF_THE_TEXT_PATH.search(name)))
        ]:
            if parameter.requires_grad:
                parameter.register_hook(torch.zeros_like)
    elif fault == "unscaled loss":
        compute = trainer.compute_loss
        trainer.compute_loss = lambda *args, num_items_in_batch=None, **kwargs: compute(*args, **kwargs)
        trainer.loss_is_scaled_for_ga = True
