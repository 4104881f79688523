"""Having a fresh interpreter load the package."""

import shutil
import tempfile
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from pytest_qlora.core.errors import QloraError
from pytest_qlora.core.evidence.package import CleanLoad
from pytest_qlora.core.files import folder_digests, json_digest
from pytest_qlora.core.integrity import Watch
from pytest_qlora.core.jobs.completions import CleanLoadJob
from pytest_qlora.core.jobs.job import Pinned
from pytest_qlora.data.adapter_files import WEIGHTS
from pytest_qlora.data.base_files import weight_files
from pytest_qlora.data.fingerprint import stored_tensors
from pytest_qlora.faults import ChangedByte, Fault, OtherBase, WrongWeights
from pytest_qlora.measure.data import measure_together
from pytest_qlora.measure.lab import Lab
from pytest_qlora.measure.package import build_package

_CONTROL_ROWS = 4
"""At a time, and the shortest first: one changed answer decides a control."""


def _job(lab: Lab, fault: Fault | None) -> CleanLoadJob:
    package, control = build_package(lab, fault), isinstance(fault, WrongWeights)
    watch = Watch.start(package.path, ["**/*"])
    batch_size = min(map(lab.batch_size, lab.recipe.row_cohorts.values()), default=1)
    return CleanLoadJob(
        label="loading the package in a fresh interpreter",
        model=lab.model,
        package=Pinned(path=package.path, digest=json_digest(folder_digests(package.path)), watch=watch),
        expected_files=package.files,
        expected_base=lab.base.weights_fingerprint,
        answers=sorted(package.answers, key=lambda each: len(each.generation.tokens)) if control else package.answers,
        batch_size=min(batch_size, _CONTROL_ROWS) if control else batch_size,
        until_a_change=control,
    )


def clean_load(lab: Lab, fault: Fault | None = None, upcoming: Sequence[object] = ()) -> CleanLoad:
    """The candidate is the first that its interpreter loads. An `upcoming` control may follow it there."""
    after_packaging = isinstance(fault, ChangedByte | OtherBase)
    job = _job(lab, None if after_packaging else fault)
    if not after_packaging:
        others = []
        with suppress(QloraError):  # That is the control's to report.
            others = [_job(lab, WrongWeights())] if not fault and WrongWeights() in upcoming else []
        return measure_together(lab, job, others)

    with tempfile.TemporaryDirectory(dir=lab.workers.scratch) as scratch:
        source = job.model.folder if isinstance(fault, OtherBase) else job.package
        copy = Pinned(path=Path(scratch, source.path.name), digest=json_digest([source.digest, repr(fault)]))
        other_base = job.model.model_copy(update={"folder": copy})
        planted = job.model_copy(update={"model": other_base} if isinstance(fault, OtherBase) else {"package": copy})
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
