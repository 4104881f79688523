"""The base of the shipped faults."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Fault:
    """Plain data that the evidence fixtures plant. Not a callable: pytest would take that for the test itself."""
