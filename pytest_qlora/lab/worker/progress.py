"""Reporting the current job's progress to the parent. A worker runs one job at a time, so the state is global."""

import time
from dataclasses import dataclass
from pathlib import Path

from pytest_qlora.lab.exchange import PROGRESS, Progress


@dataclass
class _Current:
    folder: Path | None = None
    order: int = 0
    first: tuple[int, float] | None = None
    """The first count that was reported, and its time. The pace is measured from there, to leave out loading."""


_current = _Current()


def begin(folder: Path, order: int) -> None:
    """Start reporting to `folder` on the job with index `order`."""
    _current.folder, _current.order, _current.first = folder, order, None
    _write(Progress(order=order))


def report(done: int, total: int) -> None:
    """Tell the parent that `done` of `total` steps are finished. This also shows that the worker has not stalled."""
    now = time.monotonic()
    first_done, first_time = _current.first = _current.first or (done, now)
    left = (now - first_time) / (done - first_done) * (total - done) if first_done < done <= total else None
    _write(Progress(order=_current.order, done=done, total=total, seconds_left=left))


def _write(progress: Progress) -> None:
    if _current.folder:  # The file is not synced to disk, because this runs inside timed steps.
        part = _current.folder / f"{PROGRESS}.part"
        part.write_text(progress.model_dump_json())
        part.replace(_current.folder / PROGRESS)
