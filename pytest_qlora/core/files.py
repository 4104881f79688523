"""Hashing and atomic writes."""

import codecs
import hashlib
import json
import os
import shutil
import uuid
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path


def file_digest(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def folder_digests(folder: Path) -> dict[str, str]:
    """SHA-256 of every file below a folder, by relative path."""
    files = sorted(path for path in folder.rglob("*") if path.is_file())
    return {path.relative_to(folder).as_posix(): file_digest(path) for path in files}


def text_digest(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()


def json_digest(value: object) -> str:
    """SHA-256 of a canonical JSON form."""
    return text_digest(json.dumps(value, sort_keys=True, separators=(",", ":")))


def change_signature(files: Iterable[Path]) -> list[object]:
    """Differs once a file has been written to. Unlike a modification time, a change time cannot be set back."""
    return [(str(file), s.st_ino, s.st_size, s.st_mtime_ns, s.st_ctime_ns) for file in files for s in [file.stat()]]


def decode_text(raw: bytes) -> str:
    """UTF-8, or what Windows editors save: that with a byte-order mark, or UTF-16."""
    return raw.decode("utf-16" if raw.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)) else "utf-8-sig")


def _beside(path: Path) -> Path:
    path.parent.mkdir(parents=True, exist_ok=True)
    return path.with_name(f".{path.name}.{uuid.uuid4().hex}.part")


def write_atomically(path: Path, text: str) -> None:
    """A reader sees the old file or the new one, never a part."""
    part = _beside(path)
    try:
        with part.open("w", encoding="utf-8") as file:
            file.write(text)
            file.flush()
            os.fsync(file.fileno())
        part.replace(path)
    finally:
        part.unlink(missing_ok=True)


@contextmanager
def building(folder: Path) -> Iterator[Path]:
    """A scratch folder that becomes `folder` once the block has finished, unless that exists by then."""
    part = _beside(folder)
    part.mkdir()
    try:
        yield part
        try:
            part.rename(folder)
        except OSError:
            if not folder.is_dir():
                raise
    finally:
        shutil.rmtree(part, ignore_errors=True)
