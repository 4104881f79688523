"""Faults in the package and in the base that it is loaded on."""

from dataclasses import dataclass

from pytest_qlora.lab.faults import Fault

__all__ = ["ChangedByte", "OtherBase", "WrongWeights"]


@dataclass(frozen=True)
class OtherBase(Fault):
    """The package is loaded on a base of the same name and shape, with other weights."""


@dataclass(frozen=True)
class ChangedByte(Fault):
    """One byte of the packaged weights is changed."""


@dataclass(frozen=True)
class WrongWeights(Fault):
    """The package has an untrained adapter instead of the candidate, and the manifest has that adapter's hash."""
