"""One run with a checkpoint in its middle, and a new trainer that resumes from it."""

import functools
import tempfile
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file, save_file
from transformers import TrainerCallback

from pytest_qlora.core.errors import BadInput
from pytest_qlora.core.evidence.runs import ResumedStep, Resumption
from pytest_qlora.core.files import json_digest
from pytest_qlora.core.jobs.training import ResumeJob
from pytest_qlora.data.adapter_files import WEIGHTS
from pytest_qlora.worker import progress
from pytest_qlora.worker.fresh import fresh_trainer, insist_on_rows

Weights = list[Any]


@dataclass
class _Run:
    initial: Weights = field(default_factory=list)
    middle: Weights = field(default_factory=list)
    """On the way into the first step after the checkpoint."""
    final: Weights = field(default_factory=list)
    optimizer: float = 0.0
    restored_as: str | None = None
    steps: list[ResumedStep] = field(default_factory=list)


def stop_and_resume(job: ResumeJob) -> Resumption:
    with tempfile.TemporaryDirectory() as scratch:
        whole = _train(job, Path(scratch, "whole"), None)
        checkpoint = Path(scratch, "whole", f"checkpoint-{job.stop_at}")
        if not checkpoint.is_dir():
            raise BadInput(f"the trainer saved no checkpoint when it was asked to at step {job.stop_at}")
        for file in checkpoint.rglob(WEIGHTS) if job.plant else ():
            # PEFT refuses a file without its saved modules, but only warns of missing LoRA matrices.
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
    insist_on_rows(trainer)
    watch = _Watch(trainer, job.stop_at, saves=checkpoint is None)
    trainer.add_callback(watch)
    trainer.training_step = functools.partial(watch.training_step, trainer.training_step)
    trainer._load_from_checkpoint = functools.partial(watch.load, trainer._load_from_checkpoint)
    trainer.train(resume_from_checkpoint=checkpoint and str(checkpoint))
    watch.run.final = watch.weights()
    return watch.run


class _Watch(TrainerCallback):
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
        """TRL trains a 4-bit base's adapter in bf16, and PEFT restores it in fp32. That loses nothing, but the two
        runs would then round differently, by enough to hide a real difference."""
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
