"""Faults that are planted only for the contracts on an adapter's files."""

from pytest_qlora.data.adapter_files import Adapter
from pytest_qlora.faults import Fault, MisstatedRank, NonFiniteWeight, RenamedKeys
from pytest_qlora.measure.candidate import planted
from pytest_qlora.measure.lab import Lab

_CHANGES: dict[type, str] = {RenamedKeys: "rename", NonFiniteWeight: "poison", MisstatedRank: "misstate"}


def planted_files(lab: Lab, adapter: Adapter, fault: Fault | None) -> Adapter:
    return planted(lab, adapter, _CHANGES[type(fault)]) if type(fault) in _CHANGES else adapter
