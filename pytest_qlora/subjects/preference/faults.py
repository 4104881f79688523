"""Faults for the controls of the `judge` and `human-review` contracts."""

from dataclasses import dataclass

from pytest_qlora.lab.faults import Fault

__all__ = ["BaseAgainstItself", "DivergedTune", "JudgePicksFirst", "OtherAdaptersSheet"]


@dataclass(frozen=True)
class BaseAgainstItself(Fault):
    """The base answers in the candidate's place."""


@dataclass(frozen=True)
class JudgePicksFirst(Fault):
    """The judge is replaced by one that always prefers the answer shown first."""


@dataclass(frozen=True)
class DivergedTune(Fault):
    """A copy of the candidate with large random weights is judged against the candidate, as if training had diverged.

    The candidate takes the base's place because a base that fails the task too would only tie with such a copy.
    """


@dataclass(frozen=True)
class OtherAdaptersSheet(Fault):
    """The review sheet is made for a zeroed copy of the candidate."""
