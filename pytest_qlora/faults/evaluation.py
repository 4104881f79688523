"""Faults of a judge and of a review."""

from dataclasses import dataclass

from pytest_qlora.faults.fault import Fault


@dataclass(frozen=True)
class BaseAgainstItself(Fault):
    """The base answers in the candidate's place."""


@dataclass(frozen=True)
class JudgePicksFirst(Fault):
    """The judge is replaced by one that always prefers the answer shown first."""


@dataclass(frozen=True)
class OtherAdaptersSheet(Fault):
    """The review sheet is made for a zeroed copy of the candidate."""
