"""Faults in training and in resuming from a checkpoint."""

from dataclasses import dataclass

from pytest_qlora.lab.faults import Fault

__all__ = ["DeadModule", "NanLoss", "RenamedCheckpoint", "UnscaledLoss"]


@dataclass(frozen=True)
class NanLoss(Fault):
    """One activation is NaN from the second step on. An existing log is edited to end as Trainer would log that."""


@dataclass(frozen=True)
class DeadModule(Fault):
    """No gradient reaches one LoRA module."""


@dataclass(frozen=True)
class UnscaledLoss(Fault):
    """The loss is not divided by the total number of tokens in the accumulated batches."""


@dataclass(frozen=True)
class RenamedCheckpoint(Fault):
    """The checkpoint's LoRA keys get the prefix that `torch.compile` adds, so none of them is restored."""
