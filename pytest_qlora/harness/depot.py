"""The controller's half of sharing between hosts: who is measuring what, and the parcels that they have sent."""

import re
import tempfile
import threading
from pathlib import Path
from typing import Any

from pytest_qlora.core.files import text_digest
from pytest_qlora.measure.sharing import CHUNK, unpack


class Depot:
    def __init__(self) -> None:
        self._spool = tempfile.TemporaryDirectory(prefix="qlora-depot-")
        self._lock = threading.Lock()
        self._claims: dict[str, object] = {}
        self._ready: set[str] = set()

    def serve(self, channel: Any) -> None:
        """Requests are answered in execnet's thread for that host, while xdist keeps the main one."""

        def answer(request: tuple[Any, ...] | None) -> None:
            if request is None:  # The host is gone, so another may take over.
                with self._lock:
                    self._claims = {name: owner for name, owner in self._claims.items() if owner is not channel}
                return
            verb, *arguments = request
            try:
                with self._lock:
                    reply = (True, getattr(self, f"_{verb}")(channel, *arguments))
            except OSError as error:
                reply = (False, str(error))
            channel.send(reply)

        channel.setcallback(answer, endmarker=None)

    def _file(self, name: str) -> Path:
        return Path(self._spool.name, text_digest(name))

    def _claim(self, owner: object, names: list[str]) -> list[str] | None:
        if any(self._claims.get(name, owner) is not owner for name in names):
            return None
        for name in set(names) - self._ready:
            self._claims[name] = owner
            self._file(name).unlink(missing_ok=True)
        return [name for name in names if name in self._ready]

    def _write(self, owner: object, name: str, chunk: bytes) -> None:
        with self._file(name).open("ab") as file:
            file.write(chunk)

    def _release(self, owner: object, name: str, whole: bool) -> None:
        if self._claims.get(name) is owner:
            del self._claims[name]
            self._ready |= {name} if whole else set()

    def _read(self, owner: object, name: str, offset: int) -> bytes:
        with self._file(name).open("rb") as file:
            file.seek(offset)
            return file.read(CHUNK)

    def close(self, output: Path) -> None:
        """Keeps the candidate and the package, so that they can be promoted here."""
        with self._spool:
            for name in self._ready:
                if re.fullmatch(r"(candidates|packages)/[0-9a-f]+", name):
                    unpack(self._file(name), None, output / name)
