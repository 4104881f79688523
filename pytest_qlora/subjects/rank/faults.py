"""The fault for the rank frontier's control."""

from dataclasses import dataclass

from pytest_qlora.lab.faults import Fault


@dataclass(frozen=True)
class PaddedRank(Fault):
    """The highest rank is chosen, and its adapter is the next lower rank's, padded with zeros."""
