"""Having a fresh interpreter load the package."""

import shutil
import tempfile
from pathlib import Path

from pytest_qlora.core.evidence.package import CleanLoad
from pytest_qlora.core.files import folder_digests, json_digest
from pytest_qlora.core.integrity import Watch
from pytest_qlora.core.jobs.completions import CleanLoadJob
from pytest_qlora.core.jobs.job import Pinned
from pytest_qlora.data.adapter_files import WEIGHTS
from pytest_qlora.data.base_files import weight_files
from pytest_qlora.data.fingerprint import stored_tensors
from pytest_qlora.faults import ChangedByte, Fault, OtherBase
from pytest_qlora.measure.lab import Lab
from pytest_qlora.measure.package import build_package


def clean_load(lab: Lab, fault: Fault | None = None) -> CleanLoad:
    after_packaging = isinstance(fault, ChangedByte | OtherBase)
    package = build_package(lab, None if after_packaging else fault)
    watch = Watch.start(package.path, ["**/*"])
    found = folder_digests(package.path)

    def job(base: Pinned, folder: Pinned) -> CleanLoadJob:
        return CleanLoadJob(
            label="loading the package in a fresh interpreter",
            model=lab.model.model_copy(update={"folder": base}),
            package=folder,
            expected_files=package.files,
            expected_base=lab.base.weights_fingerprint,
            answers=package.answers,
            batch_size=min(map(lab.batch_size, lab.recipe.row_cohorts.values()), default=1),
        )

    base, folder = lab.model.folder, Pinned(path=package.path, digest=json_digest(found), watch=watch)
    if not after_packaging:
        return lab.workers.measure(job(base, folder))

    with tempfile.TemporaryDirectory(dir=lab.workers.scratch) as scratch:
        source = base if isinstance(fault, OtherBase) else folder
        copy = Pinned(path=Path(scratch, source.path.name), digest=json_digest([source.digest, repr(fault)]))
        planted = job(copy, folder) if isinstance(fault, OtherBase) else job(base, copy)
        if cached := lab.workers.cached(planted):
            return cached
        (_other_base if isinstance(fault, OtherBase) else _change_a_byte)(source.path, copy.path)
        return lab.workers.measure(planted)


def _change_a_byte(package: Path, copy: Path) -> None:
    shutil.copytree(package, copy)
    with (copy / WEIGHTS).open("r+b") as file:
        file.seek(-2, 2)
        byte = file.read(1)[0]
        file.seek(-2, 2)
        file.write(bytes([byte ^ 1]))


def _other_base(base: Path, copy: Path) -> None:
    """Only the smallest shard is copied, and in it the weights of one matrix are moved along."""
    shard = min(weight_files(base), key=lambda file: file.stat().st_size)
    copy.mkdir()
    for file in base.iterdir():
        if file == shard:
            shutil.copyfile(file, copy / file.name)
        else:
            (copy / file.name).symlink_to(file.absolute())
    tensor = min(stored_tensors(shard), key=lambda tensor: (len(tensor.shape) < 2, tensor.size))
    with (copy / shard.name).open("r+b") as stream:
        stream.seek(tensor.start)
        data = stream.read(tensor.size)
        stream.seek(tensor.start)
        stream.write(bytes([data[8] ^ 1]) + data[9:] + data[:8])  # The flipped bit changes a constant matrix too.
