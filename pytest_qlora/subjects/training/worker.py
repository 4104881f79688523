"""Run a few steps of the user's trainer, to watch its health and to test stopping and resuming."""

import functools
import tempfile
import time
from collections import defaultdict
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file, save_file
from transformers import TrainerCallback

from pytest_qlora.core.errors import BadInput
from pytest_qlora.core.files import json_digest
from pytest_qlora.data.adapter_files import OFF_THE_TEXT_PATH, WEIGHTS
from pytest_qlora.lab.worker import progress
from pytest_qlora.lab.worker.trainer import fresh_trainer, require_rows
from pytest_qlora.subjects.training.evidence import (
    Change,
    HealthJob,
    LoggedStep,
    ResumedStep,
    ResumeJob,
    Resumption,
    RunHistory,
)

_LORA_MATRICES = (".lora_A", ".lora_B", ".lora_embedding_")
Weights = list[Any]


def run_briefly(job: HealthJob) -> RunHistory:
    """Train for a few steps, and record the losses, gradients and weight changes."""
    with tempfile.TemporaryDirectory() as scratch:
        validation = job.validation.read() if job.validation else None
        trainer = fresh_trainer(job.model, job.trainer, job.rows.read(), Path(scratch), validation)
        require_rows(trainer)
        modules = _lora_modules(trainer.model)
        _plant(job.plant, trainer, modules)
        # A control needs only one finding, so it skips the forward passes that other findings need.
        watch = _HealthWatch(trainer, modules, compares=job.plant is None)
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
            accumulated_loss=_accumulated_loss(trainer, watch.first_batch)
            if job.plant in (None, "unscaled loss")
            else None,
        )


def _lora_modules(model: Any) -> dict[str, list[Any]]:
    """Return the LoRA parameters of each adapted module."""
    modules = defaultdict(list)
    for name, parameter in model.named_parameters():
        for matrix in (matrix for matrix in _LORA_MATRICES if matrix in name):
            modules[name.partition(matrix)[0].removeprefix("base_model.model.")].append(parameter)
    return modules


def _busy_seconds() -> float:
    """Read a clock that stops while this thread waits for a core, so that a busy machine does not look slow."""
    waited = 0.0
    with suppress(OSError, ValueError, IndexError):
        waited = int(Path("/proc/thread-self/schedstat").read_text().split()[1]) / 1e9
    return time.perf_counter() - waited


class _HealthWatch(TrainerCallback):
    """Records each step. It reads the loss from `training_step`, because Trainer's log replaces a NaN with 0."""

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


def _accumulated_loss(trainer: Any, batch: dict[str, Any]) -> Change:
    """Return the loss of one batch alone, and of that batch accumulated twice.

    The two should be equal. Repeating one batch needs no more memory than the recipe does.
    """
    losses = []
    for times in (1, 2):
        trainer.args.gradient_accumulation_steps = trainer.current_gradient_accumulation_steps = times
        batches, items = trainer.get_batch_samples(
            iter([dict(batch) for _ in range(times)]), times, trainer.args.device
        )
        # With the same seed both micro-batches give the same loss, so only one of them is run.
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


@dataclass
class _Run:
    """The trainable weights at three points of one training, and the steps that it took."""

    initial: Weights = field(default_factory=list)
    middle: Weights = field(default_factory=list)
    """The weights at the start of the first step after the checkpoint."""
    final: Weights = field(default_factory=list)
    optimizer: float = 0.0
    """The sum of the absolute values of the optimizer's state, at the same point."""
    restored_as: str | None = None
    steps: list[ResumedStep] = field(default_factory=list)


def stop_and_resume(job: ResumeJob) -> Resumption:
    """Train once without stopping, train again from that run's checkpoint, and compare the two."""
    with tempfile.TemporaryDirectory() as scratch:
        whole = _train(job, Path(scratch, "whole"), None)
        checkpoint = Path(scratch, "whole", f"checkpoint-{job.stop_at}")
        if not checkpoint.is_dir():
            raise BadInput(f"the trainer saved no checkpoint when it was asked to at step {job.stop_at}")
        for file in checkpoint.rglob(WEIGHTS) if job.plant else ():
            # Only LoRA keys are renamed: PEFT warns about missing LoRA matrices, but refuses missing saved modules.
            renamed = {"_orig_mod." * (".lora_" in key) + key: value.clone() for key, value in load_file(file).items()}
            save_file(renamed, file, metadata={"format": "pt"})
        again = _train(job, Path(scratch, "again"), checkpoint)
        learnt = _distance(whole.initial, whole.final)
        drift, noise = _share(_distance(whole.final, again.final), learnt), 0.0
        same_start = _distance(whole.initial, again.initial) == 0
        if drift and same_start and job.model.device != "cpu" and not job.plant:
            noise = _share(_distance(whole.final, _train(job, Path(scratch, "twin"), None).final), learnt)
    restored = again.middle if again.steps and again.steps[0].step > job.stop_at else again.initial
    return Resumption(
        stopped_at=job.stop_at,
        uninterrupted=[step for step in whole.steps if step.step > job.stop_at],
        resumed=again.steps,
        same_start=same_start,
        restored_as=again.restored_as,
        adapter_error=_share(_distance(whole.middle, restored), _distance(whole.initial, whole.middle)),
        optimizer_error=_share(abs(whole.optimizer - again.optimizer), whole.optimizer),
        drift=drift,
        noise=noise,
    )


def _train(job: ResumeJob, output: Path, checkpoint: Path | None) -> _Run:
    trainer = fresh_trainer(job.model, job.trainer, job.rows.read(), output)
    require_rows(trainer)
    watch = _ResumeWatch(trainer, job.stop_at, saves=checkpoint is None)
    trainer.add_callback(watch)
    trainer.training_step = functools.partial(watch.training_step, trainer.training_step)
    trainer._load_from_checkpoint = functools.partial(watch.load, trainer._load_from_checkpoint)
    trainer.train(resume_from_checkpoint=checkpoint and str(checkpoint))
    watch.run.final = watch.weights()
    return watch.run


class _ResumeWatch(TrainerCallback):
    """Records a `_Run`. With `saves`, it also makes the trainer save a checkpoint at step `stop_at`."""

    def __init__(self, trainer: Any, stop_at: int, *, saves: bool) -> None:
        self.trainer, self.stop_at, self.saves = trainer, stop_at, saves
        self._names = [name for name, parameter in trainer.model.named_parameters() if parameter.requires_grad]
        self.run = _Run(initial=self.weights())
        self._tokens: list[Any] = []
        self._loss = self._rate = 0.0

    def weights(self) -> Weights:
        parameters = dict(self.trainer.model.named_parameters())
        return [parameters[name].detach().to("cpu", copy=True) for name in self._names]

    def load(self, call: Callable[..., Any], *args: Any, **kwargs: Any) -> None:
        """Load the checkpoint, then convert the adapter back to the dtype that training started with.

        TRL trains a 4-bit base's adapter in bf16, and PEFT restores it in fp32. That loses nothing, but the two runs
        would then round differently, by enough to hide a real difference.
        """
        call(*args, **kwargs)
        parameters = dict(self.trainer.model.named_parameters())
        for name, before in zip(self._names, self.run.initial, strict=True):
            if parameters[name].dtype.itemsize > before.dtype.itemsize:
                self.run.restored_as = str(parameters[name].dtype).removeprefix("torch.")
                parameters[name].data = parameters[name].data.to(before.dtype)

    def training_step(self, call: Callable[..., Any], model: Any, inputs: Any, *args: Any, **kwargs: Any) -> Any:
        self._tokens.append(inputs["input_ids"].tolist())
        loss = call(model, inputs, *args, **kwargs)
        self._loss += float(loss)
        return loss

    def on_step_begin(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        optimizer = self.trainer.optimizer
        self._tokens, self._loss, self._rate = [], 0.0, float(optimizer.param_groups[0]["lr"] or 0)
        if state.global_step == self.stop_at:
            tensors = [value for held in optimizer.state.values() for value in held.values() if torch.is_tensor(value)]
            self.run.middle = self.weights()
            self.run.optimizer = sum(float(tensor.float().abs().sum()) for tensor in tensors)

    def on_step_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        step, batches = state.global_step, json_digest(self._tokens)[:16]
        self.run.steps.append(ResumedStep(step=step, batches=batches, learning_rate=self._rate, loss=self._loss))
        control.should_save = self.saves and step == self.stop_at
        progress.report(step, state.max_steps)


def _distance(first: Weights, second: Weights) -> float:
    return float(sum(float((a.float() - b.float()).square().sum()) for a, b in zip(first, second, strict=False)) ** 0.5)


def _share(part: float, whole: float) -> float:
    return part / whole if whole else float("inf") if part else 0.0
