"""Showing that long work is under way."""

import shutil
import sys
import time
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext

from pytest_qlora.core.text import printable


class ProgressLine:
    """One line that is rewritten on a terminal, and a line now and then in a log."""

    def __init__(
        self, uncaptured: Callable[[], AbstractContextManager[object]] = nullcontext, *, rewrite: bool = True
    ) -> None:
        self._uncaptured, self._rewrite = uncaptured, rewrite
        self._next = time.monotonic() + 3
        self._shown = self._in_place = False

    def show(self, text: str) -> None:
        if time.monotonic() < self._next:
            return
        with self._uncaptured():
            self._in_place = self._rewrite and sys.stderr.isatty()
            lead, line = "" if self._shown else "\n", printable(f"qlora: {text}")
            if self._in_place:
                sys.stderr.write(f"{lead}\r\x1b[K{line[: shutil.get_terminal_size().columns - 1]}")
            else:
                sys.stderr.write(f"{lead}{line}\n")
            sys.stderr.flush()
        self._shown, self._next = True, time.monotonic() + (0.5 if self._in_place else 20)

    def clear(self) -> None:
        if self._shown and self._in_place:
            with self._uncaptured():
                sys.stderr.write("\r\x1b[K")
                sys.stderr.flush()
        self._shown = False
