"""Training an adapter: the candidate in full, or another adapter for a few steps."""

import json
import shutil
import tempfile
import time
from pathlib import Path
from typing import Any

from transformers import TrainerCallback

from pytest_qlora.core.errors import BadInput
from pytest_qlora.core.files import discard
from pytest_qlora.core.integrity import seal, sealed_digests
from pytest_qlora.data.adapter_files import CONFIG, canonical
from pytest_qlora.data.encoding import IGNORED
from pytest_qlora.lab.evidence import PROVENANCE, Provenance, TrainingLog, TrainJob
from pytest_qlora.lab.exchange import write_entry
from pytest_qlora.lab.worker import progress
from pytest_qlora.lab.worker.cpu import dequantize_once
from pytest_qlora.lab.worker.load import load_base
from pytest_qlora.lab.worker.serve import files_read_by
from pytest_qlora.lab.worker.trainer import BRIEF, build_trainer, encode_rows, training_tokenizer

_CHECKPOINT_SECONDS = 120


class _Progress(TrainerCallback):
    def on_step_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        progress.report(state.global_step, state.max_steps)

    def on_prediction_step(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        progress.report(state.global_step, state.max_steps)  # A long evaluation is not a stall.


class _Checkpoints(TrainerCallback):
    """Saves a checkpoint every two minutes unless the recipe says when, and seals each one once it is complete."""

    def __init__(self, job: TrainJob) -> None:
        self.job, self.by_the_clock = job, not job.trainer.training.keys() & {"save_strategy", "save_steps"}
        self.saved = time.monotonic()

    def on_step_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        if self.by_the_clock and time.monotonic() - self.saved > _CHECKPOINT_SECONDS:
            control.should_save = True

    def on_save(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        folder = Path(args.output_dir, f"checkpoint-{state.global_step}")
        self.job.require_unchanged_files()
        _record_provenance(self.job, folder)
        seal(folder)
        self.saved = time.monotonic()


def train(job: TrainJob) -> TrainingLog:
    spec = job.trainer
    if job.checkpoints is None:
        spec = spec.with_training(**BRIEF)
    elif "save_total_limit" not in spec.training:
        spec = spec.with_training(save_total_limit=2)
    tokenizer = training_tokenizer(job.model, spec)
    rows = encode_rows(job.rows.read(), tokenizer, spec)
    if not any(label != IGNORED for row in rows for label in row["labels"][: spec.training["max_length"]]):
        raise BadInput(f"no training row has an answer within training.max_length = {spec.training['max_length']}")
    validation = encode_rows(job.validation.read(), tokenizer, spec) if job.validation else None

    with tempfile.TemporaryDirectory() as scratch:
        output = job.checkpoints or Path(scratch)
        trainer = build_trainer(spec, load_base(job.model), tokenizer, rows, validation, output)
        dequantize_once(trainer.model)
        trainer.add_callback(_Progress())
        if job.checkpoints:
            trainer.add_callback(_Checkpoints(job))
        trainer.train(resume_from_checkpoint=_last_usable_checkpoint(job, output))
    with job.building() as folder:
        trainer.save_model(str(folder))
        trainer.state.save_to_json(str(folder / "trainer_state.json"))
        (folder / "training_args.bin").unlink(missing_ok=True)  # It is a pickle, which is unsafe to load.
        _name_the_base(folder / CONFIG, job.base_reference)
        _record_provenance(job, folder)
    if job.checkpoints:
        shutil.rmtree(job.checkpoints, ignore_errors=True)
    return TrainingLog(
        steps=trainer.state.global_step,
        losses={entry["step"]: entry["loss"] for entry in trainer.state.log_history if "loss" in entry},
        rows=len(rows),
        trainable_parameters=trainer.get_num_trainable_parameters(),
    )


def _record_provenance(job: TrainJob, folder: Path) -> None:
    write_entry(folder / PROVENANCE, Provenance(files_read=files_read_by(job), plain_rows=job.plain_rows))


def _last_usable_checkpoint(job: TrainJob, folder: Path) -> str | None:
    """Return the newest checkpoint that is complete and was trained from the current inputs. Delete any newer ones."""
    steps = {
        int(step): path for path in folder.glob("checkpoint-*") if (step := path.name.partition("-")[2]).isdecimal()
    }
    for _, checkpoint in sorted(steps.items(), reverse=True):
        provenance = Provenance.of(checkpoint)
        if provenance and not provenance.outdated_by(job) and sealed_digests(checkpoint):
            return str(checkpoint)
        discard(checkpoint)
    return None


def _name_the_base(file: Path, reference: tuple[str, str | None] | None) -> None:
    """Write the base's Hub id and commit into the adapter's config, in place of the local folder that PEFT records."""
    if not file.is_file():
        raise BadInput(f"the trainer saved no {CONFIG}; its model has to be a PEFT model")
    config = canonical(json.loads(file.read_bytes()))
    if reference:
        config["base_model_name_or_path"], config["revision"] = reference
    file.write_text(json.dumps(config, indent=2, sort_keys=True))
