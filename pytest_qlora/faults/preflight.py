"""The fault of the preflight."""

from dataclasses import dataclass

from pytest_qlora.faults.fault import Fault

__all__ = ["NominalCapacity"]


@dataclass(frozen=True)
class NominalCapacity(Fault):
    """The budget is drawn against the size that the card is sold by, with nothing set aside for driver or context."""
