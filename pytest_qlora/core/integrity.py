"""Noticing that files have changed: those that are being judged, and those that we derived."""

import functools
from collections.abc import Iterable, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path
from typing import Annotated, Any, Self

from pydantic import PlainSerializer, SerializationInfo

from pytest_qlora.core import limits
from pytest_qlora.core.errors import BadInput
from pytest_qlora.core.files import file_digest, write_atomically
from pytest_qlora.core.frozen import Frozen
from pytest_qlora.core.units import MiB

SEAL = ".qlora-seal"


def signatures(folder: Path, patterns: Iterable[str]) -> dict[str, str]:
    """By relative path, a value that differs once the file has been written to. No program can set it back."""
    found = {}
    for file in (file for pattern in patterns for file in folder.glob(pattern)):
        with suppress(OSError):
            if file.is_file() and file.name != SEAL:
                found[file.relative_to(folder).as_posix()] = _signature(file)
    return found


def _signature(file: Path) -> str:
    status = file.stat()
    return f"{status.st_ino} {status.st_size} {status.st_mtime_ns} {status.st_ctime_ns}"


def current_digest(file: Path) -> str | None:
    """None if it cannot be read. A large file is hashed again only after it has been written to."""
    with suppress(OSError):
        if file.is_file():
            return file_digest(file) if file.stat().st_size < MiB else _remembered_digest(file, _signature(file))
    return None


@functools.cache
def _remembered_digest(file: Path, signature: str) -> str:
    return file_digest(file)


def differing(root: Path, digests: Mapping[str, str]) -> list[str]:
    """The files, named from `root`, that no longer have these digests."""
    return [name for name, digest in digests.items() if current_digest(root / name) != digest]


class Watch(Frozen):
    """Some files of a folder, as they were just before they were hashed."""

    folder: Path
    patterns: tuple[str, ...]
    before: dict[str, str]

    @classmethod
    def start(cls, folder: Path, patterns: Iterable[str]) -> Self:
        patterns = tuple(patterns)
        return cls(folder=folder.absolute(), patterns=patterns, before=signatures(folder, patterns))

    def changed(self) -> list[Path]:
        """Those that were written to, replaced, added or removed since, even if they were then put back."""
        now = signatures(self.folder, self.patterns)
        return [self.folder / name for name in sorted(now | self.before) if now.get(name) != self.before.get(name)]


def changed_meanwhile(file: object) -> BadInput:
    return BadInput(f"{file} changed during the run; run again once nothing writes to it")


class _Seal(Frozen):
    digests: dict[str, str]
    signatures: dict[str, str]


def digests_of(folder: Path, names: Iterable[str]) -> dict[str, str]:
    names = sorted(names)
    with ThreadPoolExecutor(8) as pool:
        return dict(zip(names, pool.map(file_digest, (folder / name for name in names)), strict=True))


def _seal_of(folder: Path) -> _Seal:
    before = signatures(folder, ["**/*"])
    return _Seal(digests=digests_of(folder, before), signatures=before)


def seal(folder: Path) -> None:
    """Record in a folder that we have just written what it holds, so that damage to it shows."""
    write_atomically(folder / SEAL, _seal_of(folder).model_dump_json())


def sealed_digests(folder: Path) -> dict[str, str] | None:
    """SHA-256 of its files. None if the folder is absent, or is not as it was sealed."""
    try:
        sealed = _Seal.model_validate_json(limits.read_bytes(folder / SEAL, limits.TYPED))
        if sealed.signatures == signatures(folder, ["**/*"]):
            return sealed.digests
        now = _seal_of(folder)
    except (OSError, ValueError, BadInput):
        return None
    if now.digests != sealed.digests:
        return None
    with suppress(OSError):  # It was only copied or linked to, and need not be hashed every time.
        write_atomically(folder / SEAL, now.model_dump_json())
    return now.digests


def outside_the_key(value: Path | str | Watch | None, info: SerializationInfo) -> Any:
    if info.context == "key" or value is None:
        return None
    return value.model_dump(mode="json") if isinstance(value, Watch) else str(value)


Place = Annotated[Path, PlainSerializer(outside_the_key)]
"""A path that is no part of a cache key: moving a project must not measure it again."""


class Pinned(Frozen):
    """A file or folder, known to the cache by its content."""

    path: Place
    digest: str
    watch: Annotated[Watch | None, PlainSerializer(outside_the_key)] = None
    """None for a copy that nothing else writes to."""
