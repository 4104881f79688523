"""Auditing an adapter's files, for a recipe or on their own."""

import tempfile
from contextlib import suppress
from pathlib import Path
from typing import Any

from pytest_qlora.core.errors import BadInput
from pytest_qlora.core.files import file_digest, json_digest
from pytest_qlora.core.integrity import Pinned
from pytest_qlora.data.adapter_files import MANIFEST, Adapter
from pytest_qlora.data.adapter_folder import AUDITED, find_adapter, is_path, read_config, side_problems
from pytest_qlora.data.base_files import find_base, is_hub_id, refuse_oversized
from pytest_qlora.data.model_folder import is_stored_quantized, read_settings
from pytest_qlora.lab.candidate import candidate, planted
from pytest_qlora.lab.faults import Fault
from pytest_qlora.lab.lab import Lab
from pytest_qlora.lab.workers import Workers
from pytest_qlora.subjects.adapter_files.evidence import (
    AdapterAuditJob,
    AdapterFiles,
    BaseReference,
    LoneAuditJob,
    UnsavedJob,
)
from pytest_qlora.subjects.adapter_files.faults import MisstatedRank, NonFiniteWeight, RenamedKeys

_OF_THE_FILES: dict[type, str] = {RenamedKeys: "rename", NonFiniteWeight: "poison", MisstatedRank: "misstate"}


def candidate_files(lab: Lab, fault: Fault | None) -> Adapter:
    """The same for the contracts that only read its files, and so can also take faults that no loader would."""
    adapter = candidate(lab, fault)
    return planted(lab, adapter, _OF_THE_FILES[type(fault)]) if type(fault) in _OF_THE_FILES else adapter


_BASE_KEYS = ("base_model_name_or_path", "revision")
_ROWS_FOR_A_TRAINER = 64


def audit_candidate(lab: Lab, fault: Fault | None = None) -> AdapterFiles:
    adapter = candidate_files(lab, fault)
    folder = adapter.path
    config, problems = read_config(folder)
    if problems:
        return AdapterFiles(problems=problems)
    files = (file for pattern in AUDITED for file in folder.glob(pattern) if file.is_file())
    digest = json_digest({file.relative_to(folder).as_posix(): file_digest(file) for file in files})
    job = AdapterAuditJob(
        label="reading the adapter's tensors",
        adapter=Pinned(path=folder, digest=digest, watch=adapter.watch),
        base=lab.model.folder,
        trust_remote_code=lab.recipe.base.trust_remote_code,
    )
    name, revision = lab.hub_reference or (None, None)
    declared = {"declared_id": name, "declared_revision": revision}
    reference = _reference(config, declared=True, **declared, stored_quantized=is_stored_quantized(lab.base_folder))
    if reference.is_path:  # This goes into the receipt, which names no folder of this machine.
        reference = reference.model_copy(update={"recorded": f".../{Path(reference.recorded or '').name}"})
    found = _evidence(folder, config, reference, job, lab.workers)
    if lab.recipe.adapter:
        return found
    rows = lab.pin(lab.training_rows[:_ROWS_FOR_A_TRAINER])
    trained = UnsavedJob(label="listing what the trainer trains", model=lab.model, trainer=lab.trainer, rows=rows)
    return found.model_copy(update={"will_be_packaged": True, "unsaved": lab.workers.measure(trained).names})


def audit_alone(
    adapter: str,
    *,
    revision: str | None,
    base: str | None,
    subfolder: str | None = None,
    trust_remote_code: bool = False,
) -> AdapterFiles:
    """Needs no project and leaves nothing behind, but for what it downloads."""
    folder = find_adapter(adapter, revision, subfolder)
    refuse_oversized(folder)
    config, problems = read_config(folder)
    if problems:
        return AdapterFiles(problems=problems)
    reference = _reference(config, declared=base is not None)
    base_folder, facts = None, dict[str, Any]()
    if base is not None:
        facts["declared_id"] = base if is_hub_id(base, Path.cwd()) else None
        at = reference.recorded_revision if base == reference.recorded else None
        base_folder = find_base(base, at, Path.cwd(), weights=False, code=trust_remote_code)
    elif reference.recorded and not (reference.is_path and is_hub_id(reference.recorded, Path.cwd())):
        at = reference.recorded_revision
        try:
            base_folder = find_base(reference.recorded, at, Path.cwd(), weights=False, code=trust_remote_code)
        except BadInput as error:
            facts["unresolved"] = str(error)
    facts["stored_quantized"] = base_folder is not None and is_stored_quantized(base_folder)
    job = LoneAuditJob(
        label="reading the adapter's tensors",
        adapter=Pinned(path=folder, digest=""),  # The cache below lasts for one job, so there is nothing to tell apart.
        base=Pinned(path=base_folder, digest="") if base_folder else None,
        trust_remote_code=trust_remote_code,
    )
    with tempfile.TemporaryDirectory() as cache:
        return _evidence(folder, config, reference.model_copy(update=facts), job, Workers(Path(cache)))


def _reference(config: dict[str, Any], **facts: Any) -> BaseReference:
    name, revision = (value if isinstance(value, str) else None for value in map(config.get, _BASE_KEYS))
    return BaseReference(recorded=name, is_path=bool(name and is_path(name)), recorded_revision=revision, **facts)


def _evidence(
    folder: Path, config: dict[str, Any], base: BaseReference, job: AdapterAuditJob, workers: Workers
) -> AdapterFiles:
    packaged: Any = {}
    with suppress(BadInput):  # `side_problems` reports a damaged manifest.
        packaged = read_settings(folder / MANIFEST).get("lora")
    return AdapterFiles(
        problems=list(side_problems(folder)),
        config={key: value for key, value in config.items() if key not in _BASE_KEYS},
        packaged_lora=packaged if isinstance(packaged, dict) else {},
        base=base,
        contents=workers.measure(job),
    )
