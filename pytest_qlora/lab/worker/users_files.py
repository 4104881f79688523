"""The files that the user's code has read in this worker."""

from pathlib import Path
from typing import Any

from pytest_qlora.core.integrity import Pinned
from pytest_qlora.core.tracking import Tracker
from pytest_qlora.lab.jobs import Job, UserFunction

_trackers: dict[Path, Tracker] = {}
"""By project. A module is imported once for all of a worker's jobs, so each job counts what earlier ones read."""


def follow(job: Job[Any]) -> None:
    for function in job.parts(UserFunction)[:1]:
        if function.root in _trackers:
            _trackers[function.root].stop()
        tracker = _trackers[function.root] = _trackers.get(function.root) or Tracker(function.root)
        tracker.ignored |= {part.path for part in job.parts(Pinned)}
        tracker.start()


def read_by(job: Job[Any]) -> dict[str, str]:
    """Named from the root of the job's function."""
    return next((_trackers[function.root].digests() for function in job.parts(UserFunction)), {})
