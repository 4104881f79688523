"""Faults in the training rows and their label masks."""

from dataclasses import dataclass

from pytest_qlora.lab.faults import Fault

__all__ = ["LeakedRows", "MaskedStopToken", "OverlongRows", "UnmaskedPrompts"]


@dataclass(frozen=True)
class LeakedRows(Fault):
    """The rows of a held-out file are added to the training rows."""


@dataclass(frozen=True)
class OverlongRows(Fault):
    """Every training row starts with more than `max_length` tokens of filler."""


@dataclass(frozen=True)
class UnmaskedPrompts(Fault):
    """The collator uses the input tokens as labels, which is what happens when a mask column is dropped."""


@dataclass(frozen=True)
class MaskedStopToken(Fault):
    """The collator masks the stop token, as happens if it masks padding by id and the pad token is the EOS."""
