"""Errors whose message is all that the user needs: they are shown without a traceback."""

import os
import traceback
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

from pytest_qlora.core.text import count


class QloraError(Exception):
    """The base class of every error that is shown without a traceback."""


class BadInput(QloraError):
    """A recipe, data file, adapter or base that cannot be used as it is."""


class BadRecipe(BadInput):
    """An invalid recipe. The message lists all of its problems."""

    def __init__(self, name: str, problems: Sequence[str]) -> None:
        self.problems = list(dict.fromkeys(problems))
        lines = "".join(f"\n  {problem}" for problem in self.problems)
        super().__init__(f"{name} has {count(len(self.problems), 'problem')}:{lines}")


class MeasurementFailed(QloraError):
    """A measurement gave no evidence: its worker crashed, was killed or stalled."""


class CannotMeasure(QloraError):
    """This machine cannot make the measurement. The contract is skipped, so the adapter is not promoted."""


class NotApplicable(QloraError):
    """The recipe gives a contract or control nothing to judge. This does not block promotion."""


def explain(error: BaseException) -> str:
    """Turn any exception into a message that gives its cause and, if it has one, its path."""
    if isinstance(error, QloraError):
        return str(error)
    if isinstance(error, OSError) and error.strerror:
        path = error.filename2 or error.filename
        return f"{error.strerror}: {path!s:.500}" if path else error.strerror
    if isinstance(error, MemoryError):
        return "this process has run out of memory"
    places = [f" ({Path(frame.filename).name}:{frame.lineno})" for frame in traceback.extract_tb(error.__traceback__)]
    return f"unexpected {type(error).__name__}{''.join(places[-1:])}: {error!s:.500}; QLORA_TRACEBACK=1 shows more"


@contextmanager
def boundary() -> Iterator[None]:
    """Turn any exception raised in the block into a QloraError. Every entry point of the package runs inside this."""
    try:
        yield
    except Exception as error:
        if os.environ.get("QLORA_TRACEBACK"):
            traceback.print_exc()
        if isinstance(error, QloraError):
            raise
        raise QloraError(explain(error)) from error
