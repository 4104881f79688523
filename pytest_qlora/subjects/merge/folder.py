"""Get the merged folder that will ship, by merging the candidate or from `[merge] path`."""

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
class MergedModel:
    """A folder with a merged model."""

    path: Path
    files: dict[str, str]
    """The current SHA-256 of each file."""
    watch: Watch

    def spec(self, lab: Lab) -> ModelSpec:
        """Return how to load the folder as a server would: in its own class, with no quantization but its own."""
        spec = folder_spec(lab, Pinned(path=self.path, digest=json_digest(self.files), watch=self.watch))
        return spec.model_copy(update={"model_class": None})

    def differences(self, lab: Lab) -> Differences:
        label = "comparing the merged folder with the base"
        return lab.workers.measure(CompareFolderJob(label=label, base=lab.model, merged=self.spec(lab)))


def merged_folder(lab: Lab, adapter: Adapter, *, planted: bool) -> MergedModel:
    """Return the folder at `[merge] path` if the recipe has one, and otherwise merge the adapter.

    An adapter with a `planted` fault is always merged, into the cache, and is not recorded for the receipt.
    """
    table = lab.recipe.merge
    if table.path and not planted:
        folder = lab.recipe.path(table.path)
        _refuse_unloadable(folder, table.path)
        watch = Watch.start(folder, _SHIPPED)
        found = MergedModel(folder, _digests(lab, watch), watch)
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
        found = MergedModel(folder, files, watch)
    if not planted:
        lab.watches.append(watch)
        prefix = "merged" if table.path else f"merged/{folder.name}"
        lab.subjects |= {f"{prefix}/{name}": digest for name, digest in found.files.items()}
    return found


def folder_spec(lab: Lab, folder: Pinned) -> ModelSpec:
    """Return the recipe's model settings for another folder, without the recipe's quantization."""
    return lab.model.model_copy(update={"folder": folder, "quantization": None})


def merge_job(lab: Lab, adapter: Adapter, into: MergeInto) -> MergeJob:
    # Judging on a CPU uses float32 only for speed, so in that case the merged files keep the base's own dtype.
    dtype = lab.recipe.merge.dtype or (None if lab.dtype == "float32" else lab.dtype)
    label = f"merging into the {into} base"
    folder, base = lab.base_folder, lab.recipe.base
    if multimodal_class(folder) and not side_files(folder) and is_hub_id(base.model, lab.recipe.root):
        with suppress(BadInput):  # A base that was downloaded only to judge text may lack its processor files.
            download(base.model, base.revision, ["config.json", PROCESSOR_FILES], what="base", subfolder=base.subfolder)
    copied = {name: file_digest(folder / name) for name in side_files(folder)}
    return MergeJob(label=label, model=lab.model, adapter=adapter.pinned, into=into, dtype=dtype, copied=copied)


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
    """Return the digest of each file in the watched folder. They are cached until a file changes."""
    entry = lab.workers.cache / "bases" / json_digest(["export", plain(watch)])
    known = None if lab.workers.fresh_since else read_entry(entry, _Digests)
    if known is None:
        write_entry(entry, known := _Digests(files=digests_of(watch.folder, watch.before)))
    return known.files
