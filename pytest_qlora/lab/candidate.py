"""Reading or training the candidate, training other adapters briefly, and planting faults in copies of an adapter."""

import shutil
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from pytest_qlora.core.defaults import lora_settings
from pytest_qlora.core.errors import BadInput
from pytest_qlora.core.files import json_digest
from pytest_qlora.core.rows import Row
from pytest_qlora.core.text import some_of
from pytest_qlora.data.adapter_files import MANIFEST, Adapter, canonical, read_adapter
from pytest_qlora.data.adapter_folder import side_problems
from pytest_qlora.data.model_folder import chat_template_of, multimodal_class, read_settings
from pytest_qlora.lab.evidence import PROVENANCE, Padding, PlantJob, Provenance, TargetsJob, TrainingLog, TrainJob
from pytest_qlora.lab.faults import Fault, ScrambledAdapter, ZeroedAdapter
from pytest_qlora.lab.jobs import TrainerSpec
from pytest_qlora.lab.lab import Lab

_CHANGES: dict[type, str] = {ZeroedAdapter: "zero", ScrambledAdapter: "scramble"}
_NOT_KEPT_IN_THE_CONFIG = {"inference_mode", "runtime_config", "task_type", "base_model_name_or_path", "revision"}
_BASE_KEYS_NOT_IN_THE_NAME = {"model", "revision", "subfolder", "plain_generate", "chat_template_kwargs"}
"""Keys of `[base]` that a candidate's name ignores. The name covers the weights and the mode by their content."""
_PEFT_DEFAULTS: dict[str, Any] = {"use_dora": False, "use_rslora": False, "lora_dropout": 0.0, "bias": "none"}


def candidate(lab: Lab, fault: Fault | None = None) -> Adapter:
    """Return the adapter at `[adapter] path`, or else the adapter that the recipe trains.

    If `fault` is ZeroedAdapter or ScrambledAdapter, return a copy with that fault planted.
    """
    if lab.candidate is None:
        given = lab.recipe.adapter
        lab.candidate = read_adapter(lab.recipe.path(given.path)) if given else trained_candidate(lab)
        lab.watches += filter(None, [lab.candidate.watch])
    adapter = lab.candidate
    lab.subjects |= {f"candidate/{name}": digest for name, digest in adapter.files.items()}
    return planted(lab, adapter, _CHANGES[type(fault)]) if type(fault) in _CHANGES else adapter


def planted(lab: Lab, adapter: Adapter, change: str, padding: Padding | None = None) -> Adapter:
    """Return a copy of the adapter with one of the changes in `worker/plant.py`."""
    job = PlantJob(label=f"planting a fault ({change})", adapter=adapter.pinned, change=change, padding=padding)
    lab.workers.measure(job)
    return read_adapter(lab.workers.folder(job))


def trained_candidate(lab: Lab) -> Adapter:
    """Return the adapter that the recipe trains, and train it if it is not in the output folder yet.

    Its folder is named by the recipe and its inputs alone, so an upgrade, a pruned cache or another device does not
    train it again.
    """
    recipe, trainer, rows = lab.recipe, lab.trainer, lab.pinned_training_rows
    validation = lab.pinned_validation_rows
    identity: list[object] = [
        lab.model.folder.digest,
        recipe.base.model_dump(exclude=_BASE_KEYS_NOT_IN_THE_NAME, exclude_defaults=True),
        [recipe.quantization, recipe.lora, recipe.training],
        [trainer.build.digest, trainer.chat_template],
        [
            json_digest([[row.messages, row.tools] if row.tools else row.messages for row in lab.training_rows]),
            validation and validation.digest,
        ],
    ]
    # These two enter the name only where they apply, so that all other candidates keep their names.
    modes = [lab.in_mode(row).chat_template_kwargs for row in lab.training_rows]
    identity += filter(None, [any(modes) and json_digest(modes), multimodal_class(lab.base_folder)])
    templated = bool(trainer.chat_template or chat_template_of(lab.base_folder))
    job = TrainJob(
        label="training the candidate",
        model=lab.model,
        trainer=trainer,
        rows=rows,
        validation=validation,
        base_reference=lab.hub_reference,
        plain_rows=json_digest([row.is_text if templated else row.plain for row in lab.training_rows]),
    )
    folder, changed = _folder_for(lab, identity, job)
    if folder.is_dir() and (damage := _damage_of(folder)):
        # The damaged candidate is not deleted, because it may have taken hours and may be repairable.
        aside = lab.output / "damaged" / f"{folder.name}-{time.time_ns()}"
        aside.parent.mkdir(exist_ok=True)
        shutil.move(folder, aside)
        job = job.model_copy(update={"label": f"{job.label} again ({damage}; moved to {aside.parent})"})
    elif changed:
        job = job.model_copy(update={"label": f"{job.label} again ({some_of(changed)} changed)"})
    if forecast := lab.workers.progress.forecast:
        forecast.leave_out_of_the_pace()
    if not folder.is_dir():
        checkpoints = folder.with_name(f"{folder.name}-checkpoints")
        lab.workers.measure(job.model_copy(update={"checkpoints": checkpoints, "output": folder}))
    if (provenance := Provenance.of(folder)) and trainer.build.root == recipe.root:
        lab.note_read(provenance.files_read)
    return read_adapter(folder)


def _folder_for(lab: Lab, identity: list[object], job: TrainJob) -> tuple[Path, list[str]]:
    """Return the candidate's folder, and the names of any inputs that have made an earlier candidate out of date.

    The files that a trainer reads are known only after it has run. If they have changed since, their new digests are
    added to `identity`, which gives another folder.
    """
    changed: dict[str, str | None] = {}
    while True:
        folder = lab.output / "candidates" / json_digest(identity)[:16]
        provenance = Provenance.of(folder)
        if provenance is None or not (since := provenance.outdated_by(job)):
            return folder, list(changed)
        identity, changed = [*identity, since], changed | since


def _damage_of(folder: Path) -> str | None:
    """Say why a stored candidate cannot be read, or return None. An edited but readable one is judged as it is."""
    if (folder / PROVENANCE).exists() and Provenance.of(folder) is None:
        return f"{PROVENANCE} is damaged"
    try:
        read_adapter(folder)
    except BadInput as error:
        return str(error)
    return next((problem.message for problem in side_problems(folder) if problem.code == "adapter.truncated"), None)


def train_briefly(lab: Lab, trainer: TrainerSpec, rows: Sequence[Row], label: str) -> tuple[Adapter, TrainingLog]:
    """Train an adapter for `[probe] steps` steps, and return it with its training log."""
    steps = lab.recipe.probe.steps
    # A full run's warm-up could outlast this training, so it is capped. A value below 1 is a fraction of the steps.
    warmup = trainer.training.get("warmup_steps", 0)
    brief = trainer.with_training(max_steps=steps, logging_steps=1, warmup_steps=min(warmup, max(1, steps // 4)))
    job = TrainJob(label=label, model=lab.model, trainer=brief, rows=lab.pin(rows))
    log = lab.workers.measure(job)
    return read_adapter(lab.workers.folder(job)), log


def conflicts(lab: Lab) -> list[str]:
    """List where the candidate contradicts the recipe: in its config or, for a package, in the base that it records."""
    adapter = candidate(lab)
    found = [
        f"lora.{key} is {wanted!r} in the recipe but {have!r} in the adapter"
        for key, wanted in canonical(lab.recipe.lora or {}).items()
        for have in [adapter.config.get(key, _PEFT_DEFAULTS.get(key))]
        if key not in _NOT_KEPT_IN_THE_CONFIG and not _agrees(lab, key, wanted, have)
    ]
    try:
        recorded = read_settings(adapter.path / MANIFEST)["base"]["weights_fingerprint"]
    except (OSError, BadInput, KeyError, TypeError):
        return found
    if recorded != lab.base.weights_fingerprint and not lab.only_on_a_server:
        found.append(f"it was packaged for base weights {recorded[:12]}, not {lab.base.weights_fingerprint[:12]}")
    return found


def _agrees(lab: Lab, key: str, wanted: Any, have: Any) -> bool:
    if isinstance(wanted, dict) and isinstance(have, dict) and key.endswith("_config"):
        return wanted.items() <= have.items()  # PEFT fills in a nested config's defaults.
    if key == "target_modules" and wanted != have:
        return _same_targets(lab, wanted, have)
    return bool(wanted == have or (not wanted and not have))


def _same_targets(lab: Lab, wanted: Any, have: Any) -> bool:
    """Whether the recipe and the candidate adapt the same modules. PEFT rewrites `target_modules` when it saves."""
    job = TargetsJob(
        label="resolving the LoRA targets",
        model=lab.model,
        configs=[lora_settings(lab.recipe) | {"target_modules": wanted}, candidate(lab).config],
    )
    first, second = lab.workers.measure(job).modules
    return first == second
