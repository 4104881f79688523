"""Evidence that is measured in rounds."""

from collections.abc import Callable, Sequence
from typing import Any, Self

from pydantic import PrivateAttr

from pytest_qlora.core.frozen import Frozen


class Growing(Frozen):
    """A check that cannot decide yet asks this for more rows. Evidence from a receipt has none to give."""

    _next_round: Callable[[Sequence[str]], Any] | None = PrivateAttr(None)
    _is_a_glance: bool = PrivateAttr(False)

    def continued_by(self, next_round: Callable[[Sequence[str]], Self] | None) -> Self:
        """The same evidence. `next_round` takes the names of the undecided cohorts, and measures more of their rows."""
        copy = self.model_copy()
        copy._next_round = next_round
        return copy

    def as_a_glance(self, usual: Callable[[], Self]) -> Self:
        """A few of a control's rows. They can show a violation, and anything else is left to the `usual` evidence."""
        copy = self.continued_by(lambda _: usual())
        copy._is_a_glance = True
        return copy

    @property
    def is_a_glance(self) -> bool:
        return self._is_a_glance

    def with_more_rows(self, cohorts: Sequence[str]) -> Self | None:
        return self._next_round(cohorts) if self._next_round else None
