"""The fault of a server that answers without the adapter."""

from dataclasses import dataclass

from pytest_qlora.lab.faults import Fault

__all__ = ["ServedBase"]


@dataclass(frozen=True)
class ServedBase(Fault):
    """A server on loopback gives the answers of the base without the adapter."""
