"""The files through which a worker and its parent communicate. Unlike pipes, files let a worker outlive its parent."""

import hashlib
import os
import signal
from contextlib import suppress
from pathlib import Path
from typing import Any, Generic, TypeVar

from pytest_qlora.core import errors, limits
from pytest_qlora.core.files import write_atomically
from pytest_qlora.core.frozen import Frozen

T = TypeVar("T", bound=Frozen)

REQUEST, PROGRESS, FAILURE, LOG = "request.json", "progress.json", "failure.json", "worker.log"
CANNOT_WRITE = os.EX_IOERR
"""The exit status of a worker that failed and could not write its failure file."""
_RERAISED_ERRORS = {kind.__name__: kind for kind in (errors.BadInput, errors.CannotMeasure, errors.NotApplicable)}
"""The errors of a worker that are raised again with the same type. Any other becomes MeasurementFailed."""


class Order(Frozen):
    """One job of a request, serialized, with its class as `module:name`."""

    job_type: str
    job: dict[str, Any]
    entry: Path
    """The path of the cache entry that the worker is to write."""


class Request(Frozen):
    orders: list[Order]


class Progress(Frozen):
    """How far a worker is. `order` is the index of the current job in the request."""

    order: int
    done: int = 0
    total: int = 0
    seconds_left: float | None = None


class Failure(Frozen):
    kind: str
    """The name of the exception's class."""
    message: str


class Measured(Frozen, Generic[T]):
    """A job's cache entry."""

    evidence: T
    files_read: dict[str, str] = {}
    """SHA-256 of each file that the user's code imported or read. These are not known in time for the cache key."""


def write_entry(path: Path, evidence: Frozen) -> None:
    """Write a cache entry atomically: a line with the checksum, then the JSON."""
    body = evidence.model_dump_json()
    write_atomically(path, f"{hashlib.sha256(body.encode()).hexdigest()}\n{body}")


def read_entry(path: Path, kind: type[T]) -> T | None:
    """Read a cache entry. Return None if it is absent or damaged."""
    try:
        checksum, _, body = limits.read_bytes(path, limits.RECEIPT).partition(b"\n")
        return kind.model_validate_json(body) if hashlib.sha256(body).hexdigest().encode() == checksum else None
    except (OSError, ValueError, errors.BadInput):
        return None


def read_progress(folder: Path) -> Progress:
    with suppress(OSError):
        return Progress.model_validate_json((folder / PROGRESS).read_bytes())
    return Progress(order=0)


def read_failure(folder: Path, status: int, label: str) -> errors.QloraError:
    """Build the error to raise for a worker that ended with a non-zero `status`."""
    if (folder / FAILURE).is_file():
        failure = Failure.model_validate_json((folder / FAILURE).read_bytes())
        if failure.kind in _RERAISED_ERRORS:
            return _RERAISED_ERRORS[failure.kind](f"{label}: {failure.message}")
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
