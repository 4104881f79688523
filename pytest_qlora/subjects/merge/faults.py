"""Faults in merging an adapter into its base."""

from dataclasses import dataclass

from pytest_qlora.lab.faults import Fault

__all__ = ["AppliedTwice", "LostTune"]


@dataclass(frozen=True)
class LostTune(Fault):
    """The base's own weights are offered as the merged model."""


@dataclass(frozen=True)
class AppliedTwice(Fault):
    """The adapter's files are left in the merged folder, so transformers applies the adapter again on loading."""
