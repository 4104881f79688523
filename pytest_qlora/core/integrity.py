"""Noticing that files have changed, both the user's files that are being judged and the folders that we built."""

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
"""The file in which a folder that we built records the digests of its other files."""


class Watch(Frozen):
    """The signatures of some files in a folder, taken just before hashing them, so that a later write is noticed."""

    folder: Path
    patterns: tuple[str, ...]
    before: dict[str, str]

    @classmethod
    def start(cls, folder: Path, patterns: Iterable[str]) -> Self:
        patterns = tuple(patterns)
        return cls(folder=folder.absolute(), patterns=patterns, before=signatures(folder, patterns))

    def changed(self) -> list[Path]:
        """List the files written, replaced, added or removed since the start, even if they were restored."""
        now = signatures(self.folder, self.patterns)
        return [self.folder / name for name in sorted(now | self.before) if now.get(name) != self.before.get(name)]


def outside_the_key(value: Path | str | Watch | None, info: SerializationInfo) -> Any:
    """Serialize a field as usual, but as None when the model is being dumped to make a cache key."""
    if info.context == "key" or value is None:
        return None
    return value.model_dump(mode="json") if isinstance(value, Watch) else str(value)


Place = Annotated[Path, PlainSerializer(outside_the_key)]
"""A path that is left out of cache keys, so that moving a project does not measure everything again."""


class Pinned(Frozen):
    """A file or folder that cache keys identify by the digest of its content, and not by its path."""

    path: Place
    digest: str
    watch: Annotated[Watch | None, PlainSerializer(outside_the_key)] = None
    """None for a private copy, which nothing else writes to."""


def signatures(folder: Path, patterns: Iterable[str]) -> dict[str, str]:
    """Return each matching file's inode, size and times as a string, by relative path.

    Any write changes that string. It includes the ctime, so no program can restore the old value.
    """
    found = {}
    for file in (file for pattern in patterns for file in folder.glob(pattern)):
        with suppress(OSError):
            if file.is_file() and file.name != SEAL:
                found[file.relative_to(folder).as_posix()] = _signature(file)
    return found


def current_digest(file: Path) -> str | None:
    """Return a file's SHA-256, or None if it is unreadable. A large file is hashed again only after a write."""
    with suppress(OSError):
        if file.is_file():
            return file_digest(file) if file.stat().st_size < MiB else _remembered_digest(file, _signature(file))
    return None


def differing(root: Path, digests: Mapping[str, str]) -> list[str]:
    """List the files that no longer have these digests. Their names are relative to `root`."""
    return [name for name, digest in digests.items() if current_digest(root / name) != digest]


def digests_of(folder: Path, names: Iterable[str]) -> dict[str, str]:
    """Hash the named files of a folder in parallel, and return each SHA-256 by name."""
    names = sorted(names)
    with ThreadPoolExecutor(8) as pool:
        return dict(zip(names, pool.map(file_digest, (folder / name for name in names)), strict=True))


def changed_meanwhile(file: object) -> BadInput:
    """Return the error for a file that changed during the run."""
    return BadInput(f"{file} changed during the run; run again once nothing writes to it")


def seal(folder: Path) -> None:
    """Record the digests of a folder that we have just written, so that later damage to it is noticed."""
    write_atomically(folder / SEAL, _seal_of(folder).model_dump_json())


def sealed_digests(folder: Path) -> dict[str, str] | None:
    """Return the SHA-256 of each file in a sealed folder, or None if the folder is missing or has changed."""
    try:
        sealed = _Seal.model_validate_json(limits.read_bytes(folder / SEAL, limits.TYPED))
        if sealed.signatures == signatures(folder, ["**/*"]):
            return sealed.digests
        now = _seal_of(folder)
    except (OSError, ValueError, BadInput):
        return None
    if now.digests != sealed.digests:
        return None
    with suppress(OSError):  # The files were only copied or linked. A new seal saves hashing them every time.
        write_atomically(folder / SEAL, now.model_dump_json())
    return now.digests


class _Seal(Frozen):
    digests: dict[str, str]
    signatures: dict[str, str]


def _seal_of(folder: Path) -> _Seal:
    before = signatures(folder, ["**/*"])
    return _Seal(digests=digests_of(folder, before), signatures=before)


def _signature(file: Path) -> str:
    status = file.stat()
    return f"{status.st_ino} {status.st_size} {status.st_mtime_ns} {status.st_ctime_ns}"


@functools.cache
def _remembered_digest(file: Path, signature: str) -> str:
    return file_digest(file)
