"""Measuring once between several GPUs, and between hosts that share no disk."""

import tarfile
import tempfile
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

from pytest_qlora.core.files import building, discard, json_digest, write_atomically
from pytest_qlora.core.units import GiB, MiB
from pytest_qlora.lab.environment import (
    CARD_VARIABLES,
    environment_digest,
    library_versions,
    measured_settings,
    worker_source_digest,
)
from pytest_qlora.lab.evidence import MachineJob
from pytest_qlora.lab.jobs import FolderJob, Job
from pytest_qlora.lab.workers import Workers

CHUNK = 8 * MiB
_LARGEST = 2 * GiB
"""A larger folder is a merged model, which is quicker to make again than to send."""


class Relay:
    """A host's end of the depot that the controller keeps. A parcel is a tar of an `entry`, a `folder`, or both."""

    def __init__(self, ask: Callable[..., Any]) -> None:
        self._ask = ask

    def claim(self, names: list[str], waiting: Callable[[], None] = lambda: None) -> list[str]:
        """Returns those that are ready. The rest are now this host's to make: all or none, so that none deadlocks."""
        while (ready := self._ask("claim", names)) is None:
            waiting()
            time.sleep(0.2)
        return list(ready)

    def give_up(self, name: str) -> None:
        self._ask("release", name, False)

    def send(self, name: str, entry: Path | None, folder: Path | None) -> None:
        with tempfile.TemporaryFile() as parcel:
            with tarfile.open(fileobj=parcel, mode="w", dereference=True) as tar:
                for part, path in (("entry", entry), ("folder", folder)):
                    if path:
                        tar.add(path, part)
            parcel.seek(0)
            while chunk := parcel.read(CHUNK):
                self._ask("write", name, chunk)
        self._ask("release", name, True)

    def fetch(self, name: str, entry: Path, folder: Path | None) -> None:
        with tempfile.NamedTemporaryFile() as parcel:
            while chunk := self._ask("read", name, parcel.tell()):
                parcel.write(chunk)
            parcel.flush()
            unpack(Path(parcel.name), entry, folder)


def unpack(parcel: Path, entry: Path | None, folder: Path | None) -> None:
    """The folder first, since an entry says that its folder is whole."""
    with tarfile.open(parcel) as tar:
        members = {member.name: member for member in tar.getmembers()}
        if folder and "folder" in members and not folder.is_dir():
            inside = [m.replace(name=name.removeprefix("folder/")) for name, m in members.items() if "/" in name]
            with building(folder) as part:
                tar.extractall(part, inside, filter="data")
        if entry and "entry" in members and (file := tar.extractfile(members["entry"])):
            write_atomically(entry, file.read().decode())


class SharingWorkers(Workers):
    def __init__(self, alone: Workers, *, like_gpu: str | None, relay: Relay | None, output: Path) -> None:
        """Evidence is keyed as if `like_gpu`, a card of the same kind, had measured it."""
        vars(self).update(vars(alone))
        self._relay, self._output = relay, output
        like = {"CUDA_VISIBLE_DEVICES": like_gpu} if like_gpu else {}
        self._shared_digest = environment_digest(self.environment | like)

    def key(self, job: Job[Any]) -> str:
        # The machine's evidence names the card, whose lock is then taken, so each card has its own.
        return super().key(job) if isinstance(job, MachineJob) else json_digest([job.digest(), self._shared_digest])

    def _folder_of(self, job: Job[Any]) -> Path | None:
        return self.folder(job) if isinstance(job, FolderJob) else None

    def _name(self, job: Job[Any]) -> str:
        """The same on every host that would measure the same. There is one candidate, whatever trains it."""
        if (folder := self._folder_of(job)) and folder.parent == self._output / "candidates":
            return f"candidates/{folder.name}"
        settings = measured_settings(self.environment) | dict.fromkeys(CARD_VARIABLES, "")
        device = [self.machine.name, self.machine.total_bytes]
        return json_digest([job.digest(), library_versions(), worker_source_digest(), device, settings])

    def _measure_under_locks(self, jobs: dict[str, Job[Any]]) -> None:
        relay = self._relay
        if relay is None or not self._may_wait or any(isinstance(j, MachineJob) for j in jobs.values()):
            return super()._measure_under_locks(jobs)
        named = {self._name(job): job for job in jobs.values()}
        label = f"waiting for another host: {next(iter(jobs.values())).label}"
        ready = relay.claim(list(named), lambda: self._waiting(label))
        try:
            for name in ready:
                job = named.pop(name)
                if isinstance(job, FolderJob) and job.output == Path():
                    discard(self.folder(job))
                relay.fetch(name, self._entry(job), self._folder_of(job))
            super()._measure_under_locks(jobs)
        finally:
            for name, job in named.items():
                folder = self._folder_of(job)
                with suppress(OSError):
                    size = sum(file.stat().st_size for file in folder.rglob("*")) if folder else 0
                    if self.cached(job) is not None and (size <= _LARGEST or name.startswith("candidates/")):
                        relay.send(name, self._entry(job), folder)
                relay.give_up(name)
