"""Hashing files, and writing them so that they appear whole or not at all."""

import fcntl
import hashlib
import json
import os
import re
import shutil
import uuid
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from pytest_qlora.core.errors import BadInput

_PART = re.compile(r"\..*\.[0-9a-f]{32}\.part", re.DOTALL)


def file_digest(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def folder_digests(folder: Path) -> dict[str, str]:
    """Return the SHA-256 of every file below a folder, by relative path."""
    files = sorted(path for path in folder.rglob("*") if path.is_file())
    return {path.relative_to(folder).as_posix(): file_digest(path) for path in files}


def text_digest(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()


def json_digest(value: object) -> str:
    """Return the SHA-256 of the value as canonical JSON."""
    return text_digest(json.dumps(value, sort_keys=True, separators=(",", ":")))


def _remove(path: Path) -> None:
    """Remove a file, a link or a folder, if it exists."""
    if path.is_dir() and not path.is_symlink():
        shutil.rmtree(path, ignore_errors=True)
    else:
        path.unlink(missing_ok=True)


def discard(path: Path) -> None:
    """Delete a file or folder. It is renamed first, so that a kill cannot leave half a folder under its name."""
    with suppress(FileNotFoundError):
        _remove(path.rename(_new_part_path(path)))


def clear_left_overs(folder: Path) -> None:
    """Remove the `.part` files and folders of killed writers. A living writer's are locked, and so are kept."""
    for part in folder.glob(".*.part"):
        if _PART.fullmatch(part.name):
            with suppress(OSError), _locked(part, fcntl.LOCK_NB):
                _remove(part)


def write_atomically(path: Path, text: str) -> None:
    """Replace a file so that readers see all of the old text or all of the new. Its permissions do not widen."""
    with _written(path, [text.encode()], path.stat().st_mode & 0o777 if path.is_file() else 0o666) as part:
        part.replace(path)


def write_new(files: Mapping[Path, Iterable[bytes]], modes: Mapping[Path, int] | None = None) -> None:
    """Create all of the files or none of them. Raise BadInput if one exists already."""
    folders = sorted({parent for path in files for parent in path.parents if not parent.exists()}, reverse=True)
    with ExitStack() as undo, ExitStack() as parts:
        undo.callback(_remove_empty, folders)
        ready = {
            path: parts.enter_context(_written(path, blocks, (modes or {}).get(path, 0o666)))
            for path, blocks in files.items()
        }
        for path, part in ready.items():
            if os.path.lexists(path):
                raise BadInput(f"{path} exists already, and is never overwritten")
            undo.callback(part.rename(path).unlink)
        undo.pop_all()


@contextmanager
def building(folder: Path, *, exist_ok: bool = True) -> Iterator[Path]:
    """Yield a scratch folder, and rename it to `folder` when the block has finished.

    With `exist_ok`, a `folder` that exists by then is kept, on the assumption that another process built the same.
    """
    with _scratch(folder, Path.mkdir) as part:
        yield part
        try:
            part.rename(folder)
        except OSError:
            if not (exist_ok and folder.is_dir()):
                raise


def _new_part_path(path: Path) -> Path:
    """Return a new hidden name beside `path`, for content that is not finished yet."""
    return path.with_name(f".{path.name[:50]}.{uuid.uuid4().hex}.part")


@contextmanager
def _locked(path: Path, flags: int = 0) -> Iterator[None]:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | flags)
        yield
    finally:
        os.close(descriptor)


@contextmanager
def _scratch(path: Path, create: Callable[[Path], object]) -> Iterator[Path]:
    """Yield a locked, hidden file or folder beside `path`, and remove it afterwards. Write errors name `path`."""
    path.parent.mkdir(parents=True, exist_ok=True)
    clear_left_overs(path.parent)
    part = _new_part_path(path)
    try:
        with ExitStack() as held:
            while not part.exists():  # Another writer may remove the part before we have locked it.
                # Each try gets a new name, because a second writer may be about to remove the last one.
                part = _new_part_path(path)
                create(part)
                with suppress(OSError):  # A file system without locks is safe too, since no part is ever cleared there.
                    held.enter_context(_locked(part))
            yield part
    except OSError as error:
        if error.errno and (error.filename is None or str(error.filename).startswith(str(part))):
            raise OSError(error.errno, error.strerror, str(path)) from None
        raise
    finally:
        with suppress(OSError):
            _remove(part)


@contextmanager
def _written(path: Path, blocks: Iterable[bytes], mode: int) -> Iterator[Path]:
    """Yield a scratch file beside `path` that already contains `blocks` and has been synced to disk."""
    with _scratch(path, lambda part: part.touch(mode | 0o600)) as part:
        with part.open("wb") as file:
            file.writelines(blocks)
            file.flush()
            os.fsync(file.fileno())
        yield part


def _remove_empty(folders: Iterable[Path]) -> None:
    for folder in folders:
        with suppress(OSError):
            folder.rmdir()
