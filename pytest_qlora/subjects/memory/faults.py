"""Faults of the contracts about memory, rank and the machine."""

from dataclasses import dataclass

from pytest_qlora.lab.faults import Fault


@dataclass(frozen=True)
class StopAfterLoad(Fault):
    """The measured window ends when the base has loaded, as if that were the cost of training."""


@dataclass(frozen=True, kw_only=True)
class Ballast(Fault):
    """Once the base has loaded, all but `leaving` bytes of the target are taken."""

    leaving: int


@dataclass(frozen=True)
class NominalCapacity(Fault):
    """The budget is drawn against the size that the card is sold by, with nothing set aside for driver or context."""


@dataclass(frozen=True)
class OversizedRank(Fault):
    """The recipe is traced at a rank so high that the adapter's weights alone would fill the target card."""


@dataclass(frozen=True)
class HalfAByteEach(Fault):
    """The base is accounted for by the rule of thumb, parameters divided by two, and not walked."""


@dataclass(frozen=True)
class UnregisteredWeights(Fault):
    """The loaded base keeps copies of an eighth of its weights in a plain attribute, as a cache of them would."""


@dataclass(frozen=True)
class UndeclaredQuantization(Fault):
    """The base is loaded with another quantization than the recipe declares."""


@dataclass(frozen=True)
class PaddedOutRows(Fault):
    """Rows are cut to a sixteenth of `max_length`, and the collator pads them out again."""


@dataclass(frozen=True)
class Untimed(Fault):
    """The paged optimizer runs without running out of memory, and nobody holds a clock."""


@dataclass(frozen=True)
class StalledOptimizer(Fault):
    """Every eighth step of the paged optimizer really waits for as long as a whole step takes."""
