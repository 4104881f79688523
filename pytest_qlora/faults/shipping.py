"""Faults of the adapter's files, its merge and its serving."""

from dataclasses import dataclass

from pytest_qlora.faults.fault import Fault


@dataclass(frozen=True)
class LostTune(Fault):
    """The base's own weights are offered as the merged model."""


@dataclass(frozen=True)
class AppliedTwice(Fault):
    """The adapter's files lie in the merged folder, so transformers applies it once more on loading."""


@dataclass(frozen=True)
class RenamedKeys(Fault):
    """Every key of the weight file has the prefix that `torch.compile` adds."""


@dataclass(frozen=True)
class NonFiniteWeight(Fault):
    """One weight of the adapter is NaN."""


@dataclass(frozen=True)
class MisstatedRank(Fault):
    """The config states twice the rank that the tensors have."""


@dataclass(frozen=True)
class ServedBase(Fault):
    """A server on loopback gives the bare base's answers."""
