"""Faults of the data, the batches and the training."""

from dataclasses import dataclass

from pytest_qlora.faults.fault import Fault


@dataclass(frozen=True)
class LeakedRows(Fault):
    """The rows of a held-out file are added to the training rows."""


@dataclass(frozen=True)
class OverlongRows(Fault):
    """Every training row starts with more than `max_length` tokens of filler."""


@dataclass(frozen=True)
class UnmaskedPrompts(Fault):
    """The collator's labels are its inputs, as when a mask column is dropped."""


@dataclass(frozen=True)
class MaskedStopToken(Fault):
    """The collator masks the stop token, as one that masks by id does when the pad token is the EOS."""


@dataclass(frozen=True)
class NanLoss(Fault):
    """From the second step on, one activation is NaN. A log from elsewhere ends as Trainer would then write it."""


@dataclass(frozen=True)
class DeadModule(Fault):
    """No gradient reaches one LoRA module."""


@dataclass(frozen=True)
class UnscaledLoss(Fault):
    """The loss ignores how many tokens the accumulated batches hold."""


@dataclass(frozen=True)
class RenamedCheckpoint(Fault):
    """The checkpoint's adapter keys get the prefix that `torch.compile` leaves, so none is restored."""
