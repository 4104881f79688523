"""The base class of faults, and the faults that any contract can plant in the candidate."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Fault:
    """A defect for the evidence fixtures to plant.

    A fault must not be callable: pytest would take a callable argument of a marker for the test itself.
    """


@dataclass(frozen=True)
class ZeroedAdapter(Fault):
    """A copy of the candidate whose weights are all zero, so that it changes nothing."""


@dataclass(frozen=True)
class ScrambledAdapter(Fault):
    """A copy of the candidate whose weights are large and random."""
