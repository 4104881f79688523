"""Audit an adapter's files, as a recipe's candidate or without a project."""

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
    StandaloneAuditJob,
    UnsavedJob,
)
from pytest_qlora.subjects.adapter_files.faults import MisstatedRank, NonFiniteWeight, RenamedKeys

_FILE_FAULTS: dict[type, str] = {RenamedKeys: "rename", NonFiniteWeight: "poison", MisstatedRank: "misstate"}
_BASE_KEYS = ("base_model_name_or_path", "revision")
_ROWS_FOR_A_TRAINER = 64


def candidate_files(lab: Lab, fault: Fault | None) -> Adapter:
    """Return the candidate for a contract that only reads its files. This also plants faults that break loading."""
    adapter = candidate(lab, fault)
    return planted(lab, adapter, _FILE_FAULTS[type(fault)]) if type(fault) in _FILE_FAULTS else adapter


def audit_candidate(lab: Lab, fault: Fault | None = None) -> AdapterFiles:
    """Audit the candidate's files. If the recipe trained it, also list trained weights that were not saved."""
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
    reference = _base_reference(
        config, declared=True, **declared, stored_quantized=is_stored_quantized(lab.base_folder)
    )
    if reference.is_path:  # The path would go into the receipt, which must not name folders of this machine.
        reference = reference.model_copy(update={"recorded": f".../{Path(reference.recorded or '').name}"})
    found = _run_audit(folder, config, reference, job, lab.workers)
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
    """Audit an adapter without a project, for `qlora check`. Only downloaded files are left behind."""
    folder = find_adapter(adapter, revision, subfolder)
    refuse_oversized(folder)
    config, problems = read_config(folder)
    if problems:
        return AdapterFiles(problems=problems)
    reference = _base_reference(config, declared=base is not None)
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
    job = StandaloneAuditJob(
        label="reading the adapter's tensors",
        adapter=Pinned(path=folder, digest=""),  # The temporary cache below serves one job, so no digest is needed.
        base=Pinned(path=base_folder, digest="") if base_folder else None,
        trust_remote_code=trust_remote_code,
    )
    with tempfile.TemporaryDirectory() as cache:
        return _run_audit(folder, config, reference.model_copy(update=facts), job, Workers(Path(cache)))


def _base_reference(config: dict[str, Any], **facts: Any) -> BaseReference:
    name, revision = (value if isinstance(value, str) else None for value in map(config.get, _BASE_KEYS))
    return BaseReference(recorded=name, is_path=bool(name and is_path(name)), recorded_revision=revision, **facts)


def _run_audit(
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
