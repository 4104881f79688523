"""The merged folder that is to ship: made here, or given."""

from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from pytest_qlora.core.errors import BadInput
from pytest_qlora.core.files import discard, file_digest, json_digest
from pytest_qlora.core.frozen import Frozen, plain
from pytest_qlora.core.integrity import Pinned, Watch, changed_meanwhile, digests_of, sealed_digests
from pytest_qlora.core.recipe.shipping import MergeInto
from pytest_qlora.data.adapter_files import Adapter
from pytest_qlora.data.base_files import (
    PROCESSOR_FILES,
    TOKENIZER_FILES,
    download,
    has_tokenizer,
    is_hub_id,
    side_files,
    weight_files,
)
from pytest_qlora.data.fingerprint import stored_tensors
from pytest_qlora.data.model_folder import multimodal_class
from pytest_qlora.lab.exchange import read_entry, write_entry
from pytest_qlora.lab.jobs import ModelSpec
from pytest_qlora.lab.lab import Lab
from pytest_qlora.subjects.merge.evidence import CompareFolderJob, Differences, MergeJob

_SHIPPED = ("*", *TOKENIZER_FILES)


class _Digests(Frozen):
    files: dict[str, str]


@dataclass(frozen=True)
class Export:
    path: Path
    files: dict[str, str]
    """SHA-256 of each file, as it is now."""
    watch: Watch

    def spec(self, lab: Lab) -> ModelSpec:
        """Loaded as a server would load it: in its own class, and any quantization is the folder's own."""
        spec = folder_spec(lab, Pinned(path=self.path, digest=json_digest(self.files), watch=self.watch))
        return spec.model_copy(update={"model_class": None})

    def differences(self, lab: Lab) -> Differences:
        label = "comparing the merged folder with the base"
        return lab.workers.measure(CompareFolderJob(label=label, base=lab.model, merged=self.spec(lab)))


def folder_spec(lab: Lab, folder: Pinned) -> ModelSpec:
    return lab.model.model_copy(update={"folder": folder, "quantization": None})


def merge_job(lab: Lab, adapter: Adapter, into: MergeInto) -> MergeJob:
    # A CPU judges in float32 only because it is quicker there; the file keeps the base's own precision.
    dtype = lab.recipe.merge.dtype or (None if lab.dtype == "float32" else lab.dtype)
    label = f"merging into the {into} base"
    folder, base = lab.base_folder, lab.recipe.base
    if multimodal_class(folder) and not side_files(folder) and is_hub_id(base.model, lab.recipe.root):
        with suppress(BadInput):  # A copy that was fetched for judging text may lack them.
            download(base.model, base.revision, ["config.json", PROCESSOR_FILES], what="base", subfolder=base.subfolder)
    copied = {name: file_digest(folder / name) for name in side_files(folder)}
    return MergeJob(label=label, model=lab.model, adapter=adapter.pinned, into=into, dtype=dtype, copied=copied)


def export(lab: Lab, adapter: Adapter, *, planted: bool) -> Export:
    """`[merge] path` if given, else the adapter merged as the recipe says. A planted adapter is always merged."""
    table = lab.recipe.merge
    if table.path and not planted:
        folder = lab.recipe.path(table.path)
        _refuse_unloadable(folder, table.path)
        watch = Watch.start(folder, _SHIPPED)
        found = Export(folder, _digests(lab, watch), watch)
    else:
        job = merge_job(lab, adapter, table.into)
        folder = (lab.workers.cache / "folders" if planted else lab.output / "merged") / job.digest()[:16]
        if folder.exists() and sealed_digests(folder) is None:
            discard(folder)
        if not folder.is_dir():
            lab.workers.measure(job.model_copy(update={"output": folder}))
        watch = Watch.start(folder, _SHIPPED)
        if (files := sealed_digests(folder)) is None:
            raise changed_meanwhile(folder)
        found = Export(folder, files, watch)
    if not planted:
        lab.watches.append(watch)
        prefix = "merged" if table.path else f"merged/{folder.name}"
        lab.subjects |= {f"{prefix}/{name}": digest for name, digest in found.files.items()}
    return found


def _refuse_unloadable(folder: Path, name: str) -> None:
    if not folder.is_dir():
        raise BadInput(f"merge.path: there is no folder {name}")
    if not (folder / "config.json").is_file():
        adapter = "; it holds an adapter that is not merged yet" * (folder / "adapter_config.json").is_file()
        raise BadInput(f"merge.path: {name} has no config.json{adapter}")
    if not has_tokenizer(folder):
        raise BadInput(f"merge.path: {name} has no tokenizer files, so no server could use it")
    for file in weight_files(folder):
        if not file.is_file():
            raise BadInput(f"merge.path: {name} has no {file.name}; only safetensors weights are read, never a pickle")
        stored_tensors(file)


def _digests(lab: Lab, watch: Watch) -> dict[str, str]:
    entry = lab.workers.cache / "bases" / json_digest(["export", plain(watch)])
    known = None if lab.workers.fresh_since else read_entry(entry, _Digests)
    if known is None:
        write_entry(entry, known := _Digests(files=digests_of(watch.folder, watch.before)))
    return known.files
