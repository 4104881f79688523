"""The faults for the preflight contract's controls."""

from dataclasses import dataclass

from pytest_qlora.lab.faults import Fault

__all__ = ["NominalCapacity", "OversizedRank"]


@dataclass(frozen=True)
class NominalCapacity(Fault):
    """The run is compared with the card's nominal size, with nothing set aside for the driver or the CUDA context."""


@dataclass(frozen=True)
class OversizedRank(Fault):
    """The recipe is traced at a rank so high that the adapter's weights alone would fill the target card."""
