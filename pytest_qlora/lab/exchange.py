"""The files through which a worker and its parent talk. Files, unlike pipes, let a worker outlive its parent."""

import hashlib
import os
from pathlib import Path
from typing import Any, Generic, TypeVar

from pytest_qlora.core import limits
from pytest_qlora.core.errors import BadInput
from pytest_qlora.core.files import write_atomically
from pytest_qlora.core.frozen import Frozen

T = TypeVar("T", bound=Frozen)

REQUEST, PROGRESS, FAILURE, LOG = "request.json", "progress.json", "failure.json", "worker.log"
CANNOT_WRITE = os.EX_IOERR
"""The exit status of a worker that could not even write why it failed."""


class Order(Frozen):
    job_type: str
    job: dict[str, Any]
    entry: Path
    """The cache entry that the worker writes."""


class Request(Frozen):
    orders: list[Order]


class Progress(Frozen):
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
    """SHA-256 of what the user's code imported and read, which no key can name beforehand."""


def write_entry(path: Path, evidence: Frozen) -> None:
    body = evidence.model_dump_json()
    write_atomically(path, f"{hashlib.sha256(body.encode()).hexdigest()}\n{body}")


def read_entry(path: Path, kind: type[T]) -> T | None:
    """None if the entry is absent or damaged."""
    try:
        checksum, _, body = limits.read_bytes(path, limits.RECEIPT).partition(b"\n")
        return kind.model_validate_json(body) if hashlib.sha256(body).hexdigest().encode() == checksum else None
    except (OSError, ValueError, BadInput):
        return None
