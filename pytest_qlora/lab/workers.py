"""Turning jobs into evidence: from the cache if it is there, else from a worker process."""

import os
import shutil
import signal
import sys
import tempfile
import time
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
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
    CANNOT_WRITE,
    FAILURE,
    LOG,
    PROGRESS,
    REQUEST,
    Failure,
    Measured,
    Order,
    Progress,
    Request,
    read_entry,
)
from pytest_qlora.lab.jobs import EvidenceT, FolderJob, Job, Stack, UserFunction
from pytest_qlora.lab.processes import Forked, Fresh, Process, server_for
from pytest_qlora.lab.progress import ProgressLine

_POLL_SECONDS = 0.25
_PASSED_ON = {kind.__name__: kind for kind in (errors.BadInput, errors.CannotMeasure, errors.NotApplicable)}


@dataclass
class _Kept:
    owner: "Workers"
    hold: ExitStack
    device_lock: int
    worker: Forked | None = None


_kept: list[_Kept] = []
"""At most one in a process, whichever `Workers` it belongs to, since they share the device and the fork server."""


def release_engine() -> None:
    """End the worker that was keeping a model loaded, if any, and give the device back."""
    if _kept:
        kept = _kept.pop()
        with kept.hold:
            if kept.worker:
                kept.worker.dismiss()


def cache_folder(root: Path | None) -> Path:
    """The cache of the project at `root`, or the user's where there is no project."""
    if chosen := os.environ.get("QLORA_CACHE_DIR"):
        return Path(chosen).absolute()
    home = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
    return root / ".qlora_cache" if root else home / "pytest-qlora"


class Workers:
    def __init__(
        self,
        cache: Path,
        *,
        environment: dict[str, str] | None = None,
        fresh_since: float = 0,
        stall_seconds: float = 1800,
        progress: ProgressLine | None = None,
    ) -> None:
        """Evidence written before the time `fresh_since` is measured again."""
        self.cache, self.fresh_since, self.stall_seconds = cache, fresh_since, stall_seconds
        self.environment = environment or worker_environment(expandable_segments=None, hub_kernels=False)
        self.progress = progress or ProgressLine()
        self._environment_digest = environment_digest(self.environment)
        self._failures: dict[str, errors.QloraError] = {}
        self._held_device: int | None = None
        self.files_read: dict[Path, dict[str, str]] = {}
        """By project, what the user's code read for the evidence that has been handed out."""
        self.keeps_engine = False
        """Whether a worker that has scored stays, model and device in hand, until `release_engine` or other work."""
        self.needs_plain_stack = False

    @cached_property
    def machine(self) -> Machine:
        return self.measure(MachineJob(label="starting the training stack"))

    @property
    def scratch(self) -> Path:
        """For temporary folders, on the cache's disk. Pruning removes those that a kill left."""
        (self.cache / "runs").mkdir(parents=True, exist_ok=True)
        return self.cache / "runs"

    def key(self, job: Job[Any]) -> str:
        return json_digest([job.digest(), self._environment_digest])

    def folder(self, job: FolderJob[Any]) -> Path:
        """Where the job leaves its folder."""
        return job.output if job.output != Path() else self.cache / "folders" / self.key(job)

    def cached(self, job: Job[EvidenceT]) -> EvidenceT | None:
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
        """The jobs that are not cached share one process, and each is cached as soon as it has finished."""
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
        """The whole machine's for a GPU, and this project's for a CPU."""
        if self.machine.uuid:
            return Path(tempfile.gettempdir(), f"pytest-qlora-{self.machine.uuid}.lock")
        return self.cache / "locks" / "cpu"

    @contextmanager
    def device(self) -> Iterator[int]:
        """Hold the device's lock, with none of our models on it."""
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
        """Not while the device is held for good: whoever is waited for may be waiting for the device."""
        return self._held_device is None or bool(_kept)

    def _waiting(self, label: str) -> None:
        release_engine()
        self.progress.show(label)

    def _measure_under_locks(self, jobs: dict[str, Job[Any]]) -> None:
        for key in jobs.keys() & self._failures.keys():  # Several contracts may wait on one failed training.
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
                    _kept.append(_Kept(self, hold, hold.enter_context(self.device())))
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
            raise _failure(folder, status, jobs[_progress(folder).order].label)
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
            if self.needs_plain_stack:  # Now, since no time is measured while a model is kept.
                server_for(self.environment, "plain")
        return kept.worker

    def _wait(self, process: Process, folder: Path, jobs: list[Job[Any]]) -> int:
        started = time.time()
        while (status := process.poll(_POLL_SECONDS)) is None:
            progress, file = _progress(folder), folder / PROGRESS
            label = jobs[progress.order].label
            if time.time() - (file.stat().st_mtime if file.exists() else started) > self.stall_seconds:
                raise errors.MeasurementFailed(
                    f"{label}: timed out after {format_duration(self.stall_seconds)} without progress "
                    f"([gate] stall_seconds)\n  log: {folder / LOG}"
                )
            self.progress.show(_describe(label, progress, len(jobs) - progress.order - 1), progress.seconds_left)
        return status


def _changed_since(job: Job[Any], measured: Measured[Any]) -> list[str]:
    return [name for function in job.parts(UserFunction)[:1] for name in differing(function.root, measured.files_read)]


def _progress(folder: Path) -> Progress:
    with suppress(OSError):
        return Progress.model_validate_json((folder / PROGRESS).read_bytes())
    return Progress(order=0)


def _describe(label: str, progress: Progress, to_follow: int) -> str:
    parts = [label]
    if progress.total:
        parts.append(f"{progress.done}/{progress.total}")
    if to_follow:
        parts.append(f"then {count(to_follow, 'more job')}")
    return ", ".join(parts)


def _failure(folder: Path, status: int, label: str) -> errors.QloraError:
    if (folder / FAILURE).is_file():
        failure = Failure.model_validate_json((folder / FAILURE).read_bytes())
        if failure.kind in _PASSED_ON:
            return _PASSED_ON[failure.kind](f"{label}: {failure.message}")
        cause = failure.message
    elif status == CANNOT_WRITE:
        return errors.MeasurementFailed(
            f"{label}: the disk is full or read-only, so nothing can be written to {folder}"
        )
    elif status < 0:
        cause = f"the worker was killed by {signal.Signals(-status).name}"
        cause += " (the kernel sends that when the host runs out of memory)" * (status == -signal.SIGKILL)
    else:
        cause = f"the worker exited with status {status}"
    return errors.MeasurementFailed(f"{label}: {cause}\n  log: {folder / LOG}")
