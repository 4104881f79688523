"""Sharing evidence between GPUs, and between hosts with no common disk, so that each job is measured once."""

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
_LARGEST_FOLDER = 2 * GiB
"""The largest folder that is sent, other than a candidate. A larger one is a merged model, and quicker to rebuild."""


class Relay:
    """A host's connection to the controller, through which hosts exchange the results of jobs.

    A result travels as a tar archive that holds a cache entry (`entry`), an output folder (`folder`), or both.
    """

    def __init__(self, ask: Callable[..., Any]) -> None:
        self._ask = ask

    def claim(self, names: list[str], waiting: Callable[[], None] = lambda: None) -> list[str]:
        """Wait until no other host is working on any of the named results, and return the names that are ready.

        This host must make the others. It claims them all at once, so that two hosts cannot deadlock.
        """
        while (ready := self._ask("claim", names)) is None:
            waiting()
            time.sleep(0.2)
        return list(ready)

    def give_up(self, name: str) -> None:
        """Release this host's claim on a result, so that another host may make it."""
        self._ask("release", name, False)

    def send(self, name: str, entry: Path | None, folder: Path | None) -> None:
        with tempfile.TemporaryFile() as archive:
            with tarfile.open(fileobj=archive, mode="w", dereference=True) as tar:
                for part, path in (("entry", entry), ("folder", folder)):
                    if path:
                        tar.add(path, part)
            archive.seek(0)
            while chunk := archive.read(CHUNK):
                self._ask("write", name, chunk)
        self._ask("release", name, True)

    def fetch(self, name: str, entry: Path, folder: Path | None) -> None:
        with tempfile.NamedTemporaryFile() as archive:
            while chunk := self._ask("read", name, archive.tell()):
                archive.write(chunk)
            archive.flush()
            unpack(Path(archive.name), entry, folder)


def unpack(archive: Path, entry: Path | None, folder: Path | None) -> None:
    """Extract a result's archive. The folder is written first, because a cache entry implies a complete folder."""
    with tarfile.open(archive) as tar:
        members = {member.name: member for member in tar.getmembers()}
        if folder and "folder" in members and not folder.is_dir():
            inside = [m.replace(name=name.removeprefix("folder/")) for name, m in members.items() if "/" in name]
            with building(folder) as part:
                tar.extractall(part, inside, filter="data")
        if entry and "entry" in members and (file := tar.extractfile(members["entry"])):
            write_atomically(entry, file.read().decode())


class SharingWorkers(Workers):
    """Workers that reuse the evidence of other GPUs of the same kind and, through a relay, of other hosts."""

    def __init__(self, alone: Workers, *, like_gpu: str | None, relay: Relay | None, output: Path) -> None:
        """Take over the state of `alone`. Evidence is cached as if `like_gpu`, a card of the same kind, measured it."""
        vars(self).update(vars(alone))
        self._relay, self._output = relay, output
        like = {"CUDA_VISIBLE_DEVICES": like_gpu} if like_gpu else {}
        self._shared_digest = environment_digest(self.environment | like)

    def key(self, job: Job[Any]) -> str:
        # A MachineJob's evidence decides which card is locked, so it is cached separately for each card.
        return super().key(job) if isinstance(job, MachineJob) else json_digest([job.digest(), self._shared_digest])

    def _folder_of(self, job: Job[Any]) -> Path | None:
        return self.folder(job) if isinstance(job, FolderJob) else None

    def _name(self, job: Job[Any]) -> str:
        """Return a name for the job's result that is the same on every host that would measure the same.

        The candidate's name does not depend on the host, because a run has only one candidate.
        """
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
                    if self.cached(job) is not None and (size <= _LARGEST_FOLDER or name.startswith("candidates/")):
                        relay.send(name, self._entry(job), folder)
                relay.give_up(name)
