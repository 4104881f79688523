"""The releases folder: numbered versions that never change, their history, and the `current` link."""

import fcntl
import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import UTC, datetime
from pathlib import Path
from typing import Literal

from pydantic import TypeAdapter

from pytest_qlora.core import limits
from pytest_qlora.core.errors import BadInput
from pytest_qlora.core.files import clear_left_overs, write_atomically
from pytest_qlora.core.frozen import Frozen
from pytest_qlora.core.recipe import parse_recipe, read_tables

_HISTORY = "history.json"


class Move(Frozen):
    """One entry of the history: a change of the `current` link."""

    action: Literal["promote", "rollback"]
    version: str
    previous: str | None
    time: str


_MOVES = TypeAdapter(list[Move])


@dataclass(frozen=True)
class Releases:
    folder: Path

    @property
    def link(self) -> Path:
        return self.folder / "current"

    def current(self) -> str | None:
        if self.link.is_symlink():
            return self.link.readlink().name
        if self.link.exists():
            raise BadInput(f"{self.link} is not a symbolic link; if the folder was copied, copy it with `cp -a`")
        return None

    def versions(self) -> list[str]:
        names = [path.name for path in self.folder.glob("v*") if re.fullmatch(r"v[0-9]+", path.name)]
        return sorted(names, key=lambda name: int(name[1:]))

    def next_version(self) -> str:
        """Return the next version's name. A number is never reused, even if its folder has been deleted."""
        used = [*self.versions(), *(move.version for move in self.moves())]
        return f"v{max((int(name[1:]) for name in used if name[1:].isdigit()), default=0) + 1}"

    def moves(self) -> list[Move]:
        """Read the history, oldest first."""
        try:
            moves = _MOVES.validate_json(limits.read_bytes(self.folder / _HISTORY, limits.GENERATED))
        except FileNotFoundError:
            return []
        except ValueError:
            raise BadInput(f"{self.folder / _HISTORY} is damaged; restore it, or delete it to start anew") from None
        # A move is recorded before it is made. If `current` has not moved, the process died in between.
        return moves[:-1] if moves and moves[-1].previous == self.current() else moves

    def before_current(self) -> str | None:
        """Return the version that the current one replaced when it was promoted, so that rollbacks keep going back."""
        current = self.current()
        promotions = [move for move in self.moves() if move.action == "promote" and move.version == current]
        return promotions[-1].previous if promotions else None

    @contextmanager
    def locked(self) -> Iterator[None]:
        """Allow one change at a time, and clear away what a killed promotion left behind."""
        self.folder.mkdir(parents=True, exist_ok=True)
        with (self.folder / ".lock").open("a") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            clear_left_overs(self.folder)
            yield

    def move(self, action: Literal["promote", "rollback"], version: str) -> None:
        """Point `current` at a version and record that, under the lock. Replacing the link is the atomic step."""
        if version == (previous := self.current()):
            return
        time = datetime.now(UTC).isoformat(timespec="seconds")
        moves = [*self.moves(), Move(action=action, version=version, previous=previous, time=time)]
        part = self.folder / ".current.part"
        part.unlink(missing_ok=True)
        part.symlink_to(version)
        write_atomically(self.folder / _HISTORY, _MOVES.dump_json(moves, indent=1).decode() + "\n")
        flush(self.folder)
        part.replace(self.link)
        flush(self.folder)


def flush(path: Path) -> None:
    """Sync a file or folder to disk."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def releases_of(recipe_file: Path) -> Releases:
    """Find a recipe's releases. Only [receipt] is validated, so that a mistake elsewhere cannot block a rollback."""
    table = read_tables(recipe_file).get("receipt", {}) if recipe_file.is_file() else {}
    recipe = parse_recipe({"base": {"model": "any"}, "receipt": table}, recipe_file)
    return Releases(recipe.path(recipe.receipt.releases))
