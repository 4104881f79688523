"""Numbered versions that never change, and the link `current`."""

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
        """A number is not used again even if its folder has been deleted."""
        used = [*self.versions(), *(move.version for move in self.moves())]
        return f"v{max((int(name[1:]) for name in used if name[1:].isdigit()), default=0) + 1}"

    def moves(self) -> list[Move]:
        try:
            moves = _MOVES.validate_json(limits.read_bytes(self.folder / _HISTORY, limits.GENERATED))
        except FileNotFoundError:
            return []
        except ValueError:
            raise BadInput(f"{self.folder / _HISTORY} is damaged; restore it, or delete it to start anew") from None
        # A move is recorded first and then made. If `current` is still where it was, its process died in between.
        return moves[:-1] if moves and moves[-1].previous == self.current() else moves

    def before_current(self) -> str | None:
        """What the current version replaced, so that rolling back again goes further back."""
        current = self.current()
        promotions = [move for move in self.moves() if move.action == "promote" and move.version == current]
        return promotions[-1].previous if promotions else None

    @contextmanager
    def locked(self) -> Iterator[None]:
        """For one change at a time. Clears away what a killed one left."""
        self.folder.mkdir(parents=True, exist_ok=True)
        with (self.folder / ".lock").open("a") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            clear_left_overs(self.folder)
            yield

    def move(self, action: Literal["promote", "rollback"], version: str) -> None:
        """Call under the lock. Replacing the link is the one step that decides between the old state and the new."""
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
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def releases_of(recipe_file: Path) -> Releases:
    """Reads only [receipt], so that a mistake elsewhere in the recipe cannot stand in the way of a rollback."""
    table = read_tables(recipe_file).get("receipt", {}) if recipe_file.is_file() else {}
    recipe = parse_recipe({"base": {"model": "any"}, "receipt": table}, recipe_file)
    return Releases(recipe.path(recipe.receipt.releases))
