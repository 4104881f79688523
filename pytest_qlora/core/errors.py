"""Errors whose message is all that the user needs: they are shown without a traceback."""

from collections.abc import Sequence

from pytest_qlora.core.text import count


class QloraError(Exception):
    """Base of the errors below."""


class BadInput(QloraError):
    """A recipe, data file, adapter or base that cannot be used as it is."""


class BadRecipe(BadInput):
    """Every problem of one recipe."""

    def __init__(self, name: str, problems: Sequence[str]) -> None:
        self.problems = list(dict.fromkeys(problems))
        lines = "".join(f"\n  {problem}" for problem in self.problems)
        super().__init__(f"{name} has {count(len(self.problems), 'problem')}:{lines}")


class MeasurementFailed(QloraError):
    """A measurement gave no evidence: its worker crashed, was killed or stalled."""


class CannotMeasure(QloraError):
    """This machine cannot make the measurement. The contract is skipped, which holds the adapter back."""


class NotApplicable(QloraError):
    """The recipe gives a contract or control nothing to judge. This blocks nothing."""
