"""The fault for the environment contract's control."""

from dataclasses import dataclass

from pytest_qlora.lab.faults import Fault

__all__ = ["OtherLock"]


@dataclass(frozen=True)
class OtherLock(Fault):
    """The lock file names a version of PEFT that is not the installed one."""
