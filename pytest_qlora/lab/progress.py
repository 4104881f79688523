"""The progress line for long work, and the estimate of how long the whole run will still take."""

import os
import shutil
import sys
import time
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager, nullcontext

from pytest_qlora.core.text import printable
from pytest_qlora.core.units import format_duration

_BELOW, _BACK = "\x1bD\x1bM\x1b7\x1bE\x1b[K", "\x1b8"
"""Terminal codes that move to a cleared line below the cursor, and back again. This keeps pytest's own line intact."""
_ERASE_BELOW = "\x1b[J"
_MEASURED_SECONDS = 0.5
"""A test item that takes less was cached or not applicable, so it does not count towards the pace."""
_ENOUGH_FOR_A_PACE = 0.05
"""The pace is used only once the timed items amount to this fraction of the remaining work.

The first items mostly import libraries, which takes equally long on any device.
"""


class Forecast:
    """Estimates the time left from each test item's usual share of a gate, and from the pace of the finished items."""

    def __init__(self, shares: Mapping[str, float], clock: Callable[[], float] = time.monotonic) -> None:
        self._waiting, self._total, self._clock = dict(shares), len(shares), clock
        self._current, self._began = 0.0, clock()
        self._seconds = self._shares = 0.0
        self.training_ahead = 0.0
        """The seconds that the candidate's training is expected to take, if it has not begun yet."""

    def begin(self, item: str) -> None:
        if self._current and (seconds := self._clock() - self._began) > _MEASURED_SECONDS:
            self._seconds, self._shares = self._seconds + seconds, self._shares + self._current
        self._current, self._began = self._waiting.pop(item, 0), self._clock()

    def leave_out_of_the_pace(self) -> None:
        """Do not time the current item. It trains the candidate, which can take any length of time."""
        self._current = self.training_ahead = 0

    def describe(self, job_seconds: float | None) -> str:
        """Return a text such as "3/5, about 40 s left". `job_seconds` is the time left in the current job, if known."""
        place = f"{self._total - len(self._waiting)}/{self._total}"
        if self._shares <= _ENOUGH_FOR_A_PACE * sum(self._waiting.values()):
            return f"{place}, over {format_duration(job_seconds)} left" if job_seconds else place
        pace = self._seconds / self._shares
        of_this_item = max(pace * self._current - (self._clock() - self._began), job_seconds or 0)
        left = of_this_item + pace * sum(self._waiting.values()) + self.training_ahead
        return f"{place}, about {format_duration(left)} left"


class ProgressLine:
    """Shows progress on stderr: as one line that is rewritten on a terminal, or as occasional lines in a log or CI."""

    def __init__(
        self, uncaptured: Callable[[], AbstractContextManager[object]] = nullcontext, *, rewrite: bool = True
    ) -> None:
        self._uncaptured = uncaptured
        self._rewrite = rewrite and not os.environ.get("CI") and os.environ.get("TERM") != "dumb"
        self._next = time.monotonic() + 3
        self._shown = self._in_place = False
        self.forecast: Forecast | None = None

    def show(self, text: str, seconds_left: float | None = None) -> None:
        """Show `text` unless it is too soon for an update. `seconds_left` is for the work that `text` names."""
        if time.monotonic() < self._next:
            return
        if self.forecast:
            text = f"{self.forecast.describe(seconds_left)}: {text}"
        elif seconds_left is not None:
            text += f", {format_duration(seconds_left)} left"
        with self._uncaptured():
            self._in_place, line = self._rewrite and sys.stderr.isatty(), printable(f"qlora: {text}")
            if self._in_place:
                sys.stderr.write(f"{_BELOW}{line[: shutil.get_terminal_size().columns - 1]}{_BACK}")
            else:
                sys.stderr.write("\n" * (not self._shown) + f"{line}\n")
            sys.stderr.flush()
        self._shown, self._next = True, time.monotonic() + (0.2 if self._in_place else 20)

    def clear(self) -> None:
        if self._shown and self._in_place:
            with self._uncaptured():
                sys.stderr.write(_ERASE_BELOW)
                sys.stderr.flush()
        self._shown = False
