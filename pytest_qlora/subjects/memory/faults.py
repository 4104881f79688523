"""The faults for the controls of the memory-ledger, quantized-base, activation-shapes and paging contracts."""

from dataclasses import dataclass

from pytest_qlora.lab.faults import Fault

__all__ = [
    "Ballast",
    "HalfAByteEach",
    "PaddedOutRows",
    "StalledOptimizer",
    "StopAfterLoad",
    "UndeclaredQuantization",
    "UnregisteredWeights",
    "Untimed",
]


@dataclass(frozen=True)
class StopAfterLoad(Fault):
    """The measurement stops once the base has loaded, as if that were the whole cost of training."""


@dataclass(frozen=True, kw_only=True)
class Ballast(Fault):
    """Once the base has loaded, a dummy tensor fills the target until only `leaving` bytes are free."""

    leaving: int


@dataclass(frozen=True)
class HalfAByteEach(Fault):
    """The base's size is estimated at half a byte per parameter, instead of being added up from its tensors."""


@dataclass(frozen=True)
class UnregisteredWeights(Fault):
    """The base keeps copies of an eighth of its weights in a plain attribute, as a weight cache would."""


@dataclass(frozen=True)
class UndeclaredQuantization(Fault):
    """The base is loaded with a different quantization from the one in the recipe."""


@dataclass(frozen=True)
class PaddedOutRows(Fault):
    """Rows are cut to a sixteenth of `max_length`, and the collator pads them back to full length."""


@dataclass(frozen=True)
class Untimed(Fault):
    """The paged optimizer runs without running out of memory, but its steps are not timed."""


@dataclass(frozen=True)
class StalledOptimizer(Fault):
    """Every eighth step of the paged optimizer sleeps for as long as a whole training step takes."""
