"""Faults for controls. Each changes what is really measured, never finished evidence."""

from pytest_qlora.faults.data import (
    DeadModule,
    LeakedRows,
    MaskedStopToken,
    NanLoss,
    OverlongRows,
    RenamedCheckpoint,
    UnmaskedPrompts,
    UnscaledLoss,
)
from pytest_qlora.faults.evaluation import BaseAgainstItself, DivergedTune, JudgePicksFirst, OtherAdaptersSheet
from pytest_qlora.faults.fault import Fault
from pytest_qlora.faults.memory import (
    Ballast,
    HalfAByteEach,
    NominalCapacity,
    OtherLock,
    OversizedRank,
    PaddedOutRows,
    PaddedRank,
    StalledOptimizer,
    StopAfterLoad,
    UndeclaredQuantization,
    UnregisteredWeights,
    Untimed,
)
from pytest_qlora.faults.quality import ChangedByte, OtherBase, ScrambledAdapter, TrainingRows, ZeroedAdapter
from pytest_qlora.faults.shipping import AppliedTwice, LostTune, MisstatedRank, NonFiniteWeight, RenamedKeys, ServedBase

__all__ = [
    "AppliedTwice",
    "Ballast",
    "BaseAgainstItself",
    "ChangedByte",
    "DeadModule",
    "DivergedTune",
    "Fault",
    "HalfAByteEach",
    "JudgePicksFirst",
    "LeakedRows",
    "LostTune",
    "MaskedStopToken",
    "MisstatedRank",
    "NanLoss",
    "NominalCapacity",
    "NonFiniteWeight",
    "OtherAdaptersSheet",
    "OtherBase",
    "OtherLock",
    "OverlongRows",
    "OversizedRank",
    "PaddedOutRows",
    "PaddedRank",
    "RenamedCheckpoint",
    "RenamedKeys",
    "ScrambledAdapter",
    "ServedBase",
    "StalledOptimizer",
    "StopAfterLoad",
    "TrainingRows",
    "UndeclaredQuantization",
    "UnmaskedPrompts",
    "UnregisteredWeights",
    "UnscaledLoss",
    "Untimed",
    "ZeroedAdapter",
]
