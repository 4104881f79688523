"""The fault for the rank frontier's control."""

from dataclasses import dataclass

from pytest_qlora.lab.faults import Fault

__all__ = ["PaddedRank"]


@dataclass(frozen=True)
class PaddedRank(Fault):
    """The highest rank is chosen, but its adapter is only the next lower rank's adapter, padded with zeros."""
