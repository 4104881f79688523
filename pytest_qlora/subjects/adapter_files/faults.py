"""Faults in an adapter's files."""

from dataclasses import dataclass

from pytest_qlora.lab.faults import Fault

__all__ = ["MisstatedRank", "NonFiniteWeight", "RenamedKeys"]


@dataclass(frozen=True)
class RenamedKeys(Fault):
    """Every key of the weight file has the prefix that `torch.compile` adds."""


@dataclass(frozen=True)
class NonFiniteWeight(Fault):
    """One weight of the adapter is NaN."""


@dataclass(frozen=True)
class MisstatedRank(Fault):
    """The config states twice the rank that the tensors have."""
