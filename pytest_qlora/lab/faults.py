"""The base class of faults, and the faults that any contract can plant in the candidate."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Fault:
    """Plain data that the evidence fixtures plant. Not a callable: pytest would take that for the test itself."""


@dataclass(frozen=True)
class ZeroedAdapter(Fault):
    """A copy of the candidate that does nothing."""


@dataclass(frozen=True)
class ScrambledAdapter(Fault):
    """A copy of the candidate whose weights are large and random."""
