"""Carrying out one request. Imports nothing heavy itself, so a job pays only for what it needs."""

import pkgutil
import sys
import traceback
from pathlib import Path

from pytest_qlora.core.errors import QloraError
from pytest_qlora.core.exchange import FAILURE, REQUEST, Failure, Request, write_entry
from pytest_qlora.core.files import write_atomically
from pytest_qlora.worker import progress


def serve(folder: Path) -> int:
    """Write each job's evidence to the cache as soon as it is there, and return the exit status."""
    try:
        for index, order in enumerate(Request.model_validate_json((folder / REQUEST).read_bytes()).orders):
            progress.begin(folder, index)
            job = pkgutil.resolve_name(order.job_type).model_validate(order.job)
            write_entry(order.entry, pkgutil.resolve_name(job.runs)(job))
    except BaseException as error:
        traceback.print_exc()
        kind = type(error).__name__
        message = str(error) if isinstance(error, QloraError) else f"{kind}: {error}"
        write_atomically(folder / FAILURE, Failure(kind=kind, message=message).model_dump_json())
        return 1
    finally:
        sys.stdout.flush()
        sys.stderr.flush()
    return 0
