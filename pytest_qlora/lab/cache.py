"""The cache's locks, and listing and pruning its entries."""

import fcntl
import os
import re
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from pytest_qlora.core.errors import BadInput
from pytest_qlora.core.files import discard

PARTS = {
    "evidence": "measurements",
    "folders": "brief trainings, planted faults and merges",
    "rows": "copies of rows for workers",
    "bases": "fingerprints of bases",
    "judge": "answers of a judge",
    "served": "answers of an exported model, and of a server that failed during a run",
    "runs": "logs and scratch folders of runs that failed or were killed",
}
"""The cache's subfolders, and what each holds."""
# Only names of this form are listed or pruned, because QLORA_CACHE_DIR may hold other things too.
_ENTRY_NAME = re.compile(r"\.?[0-9a-f]{16,64}(\..*)?|tmp\w{8}")


@contextmanager
def locked(path: Path, waiting: Callable[[], None] = lambda: None) -> Iterator[int]:
    """Hold an exclusive lock on `path` and yield its descriptor. `waiting` is called while another process has it.

    The lock is released by closing and never by unlocking, so it lasts as long as any process that was given the
    descriptor.
    """
    path.parent.mkdir(parents=True, exist_ok=True)
    try:
        descriptor = os.open(path, os.O_RDONLY)  # Linux refuses O_CREAT on another user's file in /tmp.
    except FileNotFoundError:
        descriptor = os.open(path, os.O_RDONLY | os.O_CREAT, 0o644)
    try:
        while True:
            try:
                fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
                break
            except BlockingIOError:
                waiting()
                time.sleep(0.05)
        yield descriptor
    finally:
        os.close(descriptor)


@dataclass(frozen=True)
class Entry:
    path: Path
    size_bytes: int
    used: float
    """The Unix time at which it was last read, if the file system records that, or else written."""

    @property
    def is_left_over(self) -> bool:
        """Whether this is a partial file or folder, left by a process that was killed while writing it."""
        return self.path.name.endswith(".part")


def entries(cache: Path) -> list[Entry]:
    found = []
    for path in sorted(path for part in PARTS for path in (cache / part).glob("*") if _ENTRY_NAME.fullmatch(path.name)):
        try:
            stats = [file.lstat() for file in path.rglob("*") if not file.is_dir()] if path.is_dir() else []
            stats = stats or [path.lstat()]
        except FileNotFoundError:  # A run has just renamed it.
            continue
        found.append(Entry(path, sum(s.st_size for s in stats), max(max(s.st_atime, s.st_mtime) for s in stats)))
    return found


@contextmanager
def in_use(cache: Path, *, alone: bool = False) -> Iterator[None]:
    """Hold the lock that keeps pruning and runs apart. Runs share it, and pruning takes it `alone`."""
    (cache / "locks").mkdir(parents=True, exist_ok=True)
    descriptor = os.open(cache / "locks" / "in-use", os.O_RDONLY | os.O_CREAT, 0o644)
    try:
        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB if alone else fcntl.LOCK_SH)
        except BlockingIOError:
            raise BadInput(f"a run is using {cache}; prune once it has ended") from None
        yield
    finally:
        os.close(descriptor)


def prune(cache: Path, *, days: float | None, most_bytes: int | None, dry_run: bool) -> list[Entry]:
    """Remove the entries that were not used for `days`, then the least recently used down to `most_bytes`.

    Return the removed entries. With `dry_run`, return them without removing them.
    """
    if not cache.is_dir():
        return []
    with in_use(cache, alone=True):
        kept, removed = 0, []
        for entry in sorted(entries(cache), key=lambda entry: -entry.used):
            old = days is not None and entry.used <= time.time() - days * 86400
            if old or entry.is_left_over or (most_bytes is not None and kept + entry.size_bytes > most_bytes):
                removed.append(entry)
            else:
                kept += entry.size_bytes
        for path in [] if dry_run else [entry.path for entry in removed]:
            discard(path)
    return removed
