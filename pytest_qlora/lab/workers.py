"""Turning jobs into evidence: from the cache if it is there, and otherwise from a worker process."""

import os
import shutil
import sys
import tempfile
import time
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, cast

from pytest_qlora.core import errors
from pytest_qlora.core.files import discard, json_digest, write_atomically
from pytest_qlora.core.integrity import changed_meanwhile, differing, sealed_digests
from pytest_qlora.core.text import count
from pytest_qlora.core.units import format_duration
from pytest_qlora.lab.cache import locked
from pytest_qlora.lab.environment import environment_digest, worker_environment
from pytest_qlora.lab.evidence import Machine, MachineJob
from pytest_qlora.lab.exchange import (
    LOG,
    PROGRESS,
    REQUEST,
    Measured,
    Order,
    Progress,
    Request,
    read_entry,
    read_failure,
    read_progress,
)
from pytest_qlora.lab.jobs import EvidenceT, FolderJob, Job, Stack, UserFunction
from pytest_qlora.lab.processes import Forked, Fresh, Process, server_for
from pytest_qlora.lab.progress import ProgressLine

_POLL_SECONDS = 0.25


@dataclass
class _KeptWorker:
    """A worker that keeps a model loaded between requests, and the device lock that is held for it."""

    owner: "Workers"
    hold: ExitStack
    device_lock: int
    worker: Forked | None = None


_kept: list[_KeptWorker] = []
"""Holds at most one item, because all the `Workers` of a process share the device and the fork server."""


def release_engine() -> None:
    """Stop the worker that keeps a model loaded, if there is one, and release the device's lock."""
    if _kept:
        kept = _kept.pop()
        with kept.hold:
            if kept.worker:
                kept.worker.dismiss()


def cache_folder(root: Path | None) -> Path:
    """Return the cache folder of the project at `root`, or the user's cache folder if there is no project."""
    if chosen := os.environ.get("QLORA_CACHE_DIR"):
        return Path(chosen).absolute()
    home = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
    return root / ".qlora_cache" if root else home / "pytest-qlora"


class Workers:
    """Runs jobs in worker processes, and caches their evidence."""

    def __init__(
        self,
        cache: Path,
        *,
        environment: dict[str, str] | None = None,
        fresh_since: float = 0,
        stall_seconds: float = 1800,
        progress: ProgressLine | None = None,
    ) -> None:
        """Evidence that was cached before the Unix time `fresh_since` is measured again."""
        self.cache, self.fresh_since, self.stall_seconds = cache, fresh_since, stall_seconds
        self.environment = environment or worker_environment(expandable_segments=None, hub_kernels=False)
        self.progress = progress or ProgressLine()
        self._environment_digest = environment_digest(self.environment)
        self._failures: dict[str, errors.QloraError] = {}
        self._held_device: int | None = None
        self.files_read: dict[Path, dict[str, str]] = {}
        """By project folder, the digests of the files that the user's code read for the evidence returned so far."""
        self.keeps_engine = False
        """Whether a worker keeps its model and the device after a `beside_engine` job.

        It keeps them until `release_engine` is called or a job of another kind runs.
        """
        self.needs_plain_stack = False
        """Whether a later job will run on the plain stack, so that its fork server is worth starting early."""

    @cached_property
    def machine(self) -> Machine:
        return self.measure(MachineJob(label="starting the training stack"))

    @property
    def scratch(self) -> Path:
        """The place for temporary folders, on the cache's disk. Pruning removes what a killed process left there."""
        (self.cache / "runs").mkdir(parents=True, exist_ok=True)
        return self.cache / "runs"

    def key(self, job: Job[Any]) -> str:
        return json_digest([job.digest(), self._environment_digest])

    def folder(self, job: FolderJob[Any]) -> Path:
        """Return the path of the job's output folder."""
        return job.output if job.output != Path() else self.cache / "folders" / self.key(job)

    def cached(self, job: Job[EvidenceT]) -> EvidenceT | None:
        """Return the job's cached evidence, or None if it is absent, damaged or out of date."""
        if (found := self._stored(job)) is None or _changed_since(job, found):
            return None
        for function in job.parts(UserFunction)[:1]:
            self.files_read.setdefault(function.root, {}).update(found.files_read)
        return cast("EvidenceT", found.evidence)

    def _stored(self, job: Job[Any]) -> Measured[Any] | None:
        entry = self._entry(job)
        if not entry.is_file() or entry.stat().st_mtime < self.fresh_since:
            return None
        if isinstance(job, FolderJob) and sealed_digests(self.folder(job)) is None:
            return None
        return read_entry(entry, cast("Any", Measured)[job.evidence])

    def measure(self, job: Job[EvidenceT]) -> EvidenceT:
        return self.measure_all([job])[0]

    def measure_all(self, jobs: Sequence[Job[EvidenceT]]) -> list[EvidenceT]:
        """Return each job's evidence. Uncached jobs share one worker, and each is cached as soon as it finishes."""
        found = [self.cached(job) for job in jobs]
        if missing := {self.key(job): job for job, evidence in zip(jobs, found, strict=True) if evidence is None}:
            try:
                self._measure_under_locks(missing)
            finally:
                self.progress.clear()
            found = [self.cached(job) for job in jobs]
        if None in found:
            job = jobs[found.index(None)]
            if (stored := self._stored(job)) and (changed := _changed_since(job, stored)):
                raise changed_meanwhile(changed[0])
            raise errors.MeasurementFailed(f"{job.label}: the worker left no readable evidence")
        return cast("list[EvidenceT]", found)

    @property
    def device_lock(self) -> Path:
        """The device's lock file. A GPU is locked for the whole machine, and the CPU only for users of this cache."""
        if self.machine.uuid:
            return Path(tempfile.gettempdir(), f"pytest-qlora-{self.machine.uuid}.lock")
        return self.cache / "locks" / "cpu"

    @contextmanager
    def device(self) -> Iterator[int]:
        """Unload any kept model, hold the device's lock, and yield the lock's descriptor."""
        release_engine()
        if self._held_device is not None:
            yield self._held_device
            return
        with locked(
            self.device_lock, lambda: self.progress.show(f"waiting for {self.machine.name}")
        ) as self._held_device:
            try:
                yield self._held_device
            finally:
                self._held_device = None

    def _entry(self, job: Job[Any]) -> Path:
        return self.cache / "evidence" / f"{self.key(job)}.json"

    @property
    def _may_wait(self) -> bool:
        """Whether it is safe to wait for another process.

        It is not inside a `device()` block, because the other process may be waiting for the device. A kept worker's
        lock is no obstacle, since it is released before waiting.
        """
        return self._held_device is None or bool(_kept)

    def _waiting(self, label: str) -> None:
        release_engine()
        self.progress.show(label)

    def _measure_under_locks(self, jobs: dict[str, Job[Any]]) -> None:
        """Run the jobs, given by cache key, holding a lock for each so that no other process measures it too."""
        # A failed job is not run again, since several contracts may depend on one failed training.
        for key in jobs.keys() & self._failures.keys():
            raise self._failures[key]
        stays = self.keeps_engine and sys.platform == "linux" and all(job.beside_engine for job in jobs.values())
        if not (stays and _kept and _kept[0].owner is self):
            release_engine()
        with ExitStack() as stack:
            label = f"waiting for another process: {next(iter(jobs.values())).label}"
            keys = sorted(jobs) if self._may_wait else []
            paths = [self.cache / "locks" / key for key in keys]
            locks = [stack.enter_context(locked(path, lambda: self._waiting(label))) for path in paths]
            if not (pending := [job for job in jobs.values() if self.cached(job) is None]):
                return
            if any(job.uses_device for job in pending) and not _kept:
                if stays and self._held_device is None:
                    hold = ExitStack()
                    _kept.append(_KeptWorker(self, hold, hold.enter_context(self.device())))
                else:
                    locks.append(stack.enter_context(self.device()))
            try:
                self._run(pending, locks)
            except errors.QloraError as error:
                if unfinished := next((job for job in pending if self.cached(job) is None), None):
                    self._failures[self.key(unfinished)] = error
                raise

    def _order(self, job: Job[Any]) -> Order:
        entry = self._entry(job)
        if isinstance(job, FolderJob) and job.output == Path():
            job = job.model_copy(update={"output": self.folder(job)})
            discard(self.folder(job))
        kind = type(job)
        return Order(job_type=f"{kind.__module__}:{kind.__name__}", job=job.model_dump(mode="json"), entry=entry)

    def _run(self, jobs: list[Job[Any]], locks: list[int]) -> None:
        folder = Path(tempfile.mkdtemp(dir=self.scratch))
        write_atomically(folder / REQUEST, Request(orders=[self._order(job) for job in jobs]).model_dump_json())
        process = self._start(folder, locks, jobs[0].stack)
        try:
            status = self._wait(process, folder, jobs)
        except BaseException:
            process.kill()
            raise
        if status != 0:
            raise read_failure(folder, status, jobs[read_progress(folder).order].label)
        shutil.rmtree(folder)

    def _start(self, folder: Path, locks: list[int], stack: Stack | None) -> Process:
        if stack is None or sys.platform != "linux":
            return Fresh(folder, self.environment, locks)
        if not _kept:
            return Forked(folder, self.environment, locks, stack)
        (kept,) = _kept
        if kept.worker is None or not kept.worker.submit(folder):
            if kept.worker:
                kept.worker.dismiss()
            kept.worker = Forked(folder, self.environment, [kept.device_lock], stack, stay=True)
            # Its imports cannot disturb a timing now, because nothing is timed while a model is kept.
            if self.needs_plain_stack:
                server_for(self.environment, "plain")
        return kept.worker

    def _wait(self, process: Process, folder: Path, jobs: list[Job[Any]]) -> int:
        """Show the worker's progress until it finishes, and return its exit status. Raise if it stalls."""
        started = time.time()
        while (status := process.poll(_POLL_SECONDS)) is None:
            progress, file = read_progress(folder), folder / PROGRESS
            label = jobs[progress.order].label
            if time.time() - (file.stat().st_mtime if file.exists() else started) > self.stall_seconds:
                raise errors.MeasurementFailed(
                    f"{label}: timed out after {format_duration(self.stall_seconds)} without progress "
                    f"([gate] stall_seconds)\n  log: {folder / LOG}"
                )
            self.progress.show(_describe(label, progress, len(jobs) - progress.order - 1), progress.seconds_left)
        return status


def _changed_since(job: Job[Any], measured: Measured[Any]) -> list[str]:
    """List the files that the user's code read for this evidence and that have changed since."""
    return [name for function in job.parts(UserFunction)[:1] for name in differing(function.root, measured.files_read)]


def _describe(label: str, progress: Progress, to_follow: int) -> str:
    parts = [label]
    if progress.total:
        parts.append(f"{progress.done}/{progress.total}")
    if to_follow:
        parts.append(f"then {count(to_follow, 'more job')}")
    return ", ".join(parts)
