"""Faults in a training and in resuming it."""

from dataclasses import dataclass

from pytest_qlora.lab.faults import Fault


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
