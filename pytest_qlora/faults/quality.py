"""Faults of the candidate, its cohorts and its package."""

from dataclasses import dataclass

from pytest_qlora.faults.fault import Fault


@dataclass(frozen=True)
class ZeroedAdapter(Fault):
    """A copy of the candidate that does nothing."""


@dataclass(frozen=True)
class ScrambledAdapter(Fault):
    """A copy of the candidate whose weights are large and random."""


@dataclass(frozen=True)
class TrainingRows(Fault):
    """Training rows are scored in place of a cohort's own."""


@dataclass(frozen=True)
class OtherBase(Fault):
    """The package is loaded on a base of the same name and shape, with other weights."""


@dataclass(frozen=True)
class ChangedByte(Fault):
    """One byte of the packaged weights is changed."""


@dataclass(frozen=True)
class WrongWeights(Fault):
    """The package holds an untrained adapter in the candidate's place, and its manifest has that file's hash."""
