"""Running the jobs of one request. This module imports no heavy library, so a job pays only for what it needs."""

import pkgutil
import sys
import traceback
from contextlib import suppress
from pathlib import Path
from typing import Any

from pytest_qlora.core.errors import QloraError, explain
from pytest_qlora.core.files import write_atomically
from pytest_qlora.core.integrity import Pinned
from pytest_qlora.core.tracking import Tracker
from pytest_qlora.core.versions import other_versions
from pytest_qlora.lab.exchange import CANNOT_WRITE, FAILURE, REQUEST, Failure, Measured, Request, write_entry
from pytest_qlora.lab.jobs import Job, UserFunction
from pytest_qlora.lab.worker import private_names, progress

_trackers: dict[Path, Tracker] = {}
"""By project folder, the tracker of the files that the user's code reads in this worker.

A module is imported only once in a worker, so each job also counts the files that earlier jobs read.
"""


def serve(folder: Path) -> int:
    """Run the request in `folder`, cache each job's evidence as soon as it is ready, and return the exit status."""
    try:
        for index, order in enumerate(Request.model_validate_json((folder / REQUEST).read_bytes()).orders):
            progress.begin(folder, index)
            write_entry(order.entry, _measured(pkgutil.resolve_name(order.job_type).model_validate(order.job)))
    except BaseException as error:
        return _report(error, folder)
    finally:
        with suppress(OSError):
            sys.stdout.flush()
            sys.stderr.flush()
    return 0


def _measured(job: Job[Any]) -> Measured[Any]:
    job.require_unchanged_files()
    run = pkgutil.resolve_name(job.runs)
    _track_reads(job)
    try:
        return Measured(evidence=run(job), files_read=files_read_by(job))
    finally:  # This is checked after a failure too, because a changed file is then the likeliest cause.
        job.require_unchanged_files()


def _track_reads(job: Job[Any]) -> None:
    for function in job.parts(UserFunction)[:1]:
        if function.root in _trackers:
            _trackers[function.root].stop()
        tracker = _trackers[function.root] = _trackers.get(function.root) or Tracker(function.root)
        tracker.ignored |= {part.path for part in job.parts(Pinned)}
        tracker.start()


def files_read_by(job: Job[Any]) -> dict[str, str]:
    """Return the digests of the files that the user's code has read, by path relative to the job's project."""
    return next((_trackers[function.root].digests() for function in job.parts(UserFunction)), {})


def _report(error: BaseException, folder: Path) -> int:
    """Write the error into `folder` for the parent, and return the exit status."""
    kind = type(error).__name__
    known = isinstance(error, QloraError) or (isinstance(error, OSError) and error.strerror)
    message = explain(error) if known else f"{kind}: {error}{other_versions()}"
    if isinstance(error, AttributeError | ImportError):
        with suppress(Exception):  # A library that cannot be imported at all may raise anything.
            message += f"; {complaint}" if (complaint := private_names.complaint()) else ""
    try:
        write_atomically(folder / FAILURE, Failure(kind=kind, message=message).model_dump_json())
    except OSError:
        return CANNOT_WRITE
    with suppress(OSError):
        traceback.print_exception(error)
    return 1
