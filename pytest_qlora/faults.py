"""Faults for controls. Each changes what is really measured, never finished evidence."""

from pytest_qlora.lab.faults import Fault, ScrambledAdapter, ZeroedAdapter
from pytest_qlora.subjects.adapter_files.faults import MisstatedRank, NonFiniteWeight, RenamedKeys
from pytest_qlora.subjects.dataset.faults import LeakedRows, MaskedStopToken, OverlongRows, UnmaskedPrompts
from pytest_qlora.subjects.environment.faults import OtherLock
from pytest_qlora.subjects.memory.faults import (
    Ballast,
    HalfAByteEach,
    PaddedOutRows,
    StalledOptimizer,
    StopAfterLoad,
    UndeclaredQuantization,
    UnregisteredWeights,
    Untimed,
)
from pytest_qlora.subjects.merge.faults import AppliedTwice, LostTune
from pytest_qlora.subjects.package.faults import ChangedByte, OtherBase, WrongWeights
from pytest_qlora.subjects.plan.faults import NominalCapacity, OversizedRank
from pytest_qlora.subjects.preference.faults import BaseAgainstItself, DivergedTune, JudgePicksFirst, OtherAdaptersSheet
from pytest_qlora.subjects.quality.faults import (
    AlwaysAgrees,
    AnswersInEnglish,
    AnswersInFrench,
    ChattyProse,
    Forgets,
    ForgetsAClass,
    GivesTaskAnswers,
    Loops,
    MakesThingsUp,
    NeverClosesThought,
    NeverStops,
    Refuses,
    RunsOn,
    SkipsThinking,
    StopsEarly,
    TrainingRows,
)
from pytest_qlora.subjects.rank.faults import PaddedRank
from pytest_qlora.subjects.serving.faults import ServedBase
from pytest_qlora.subjects.training.faults import DeadModule, NanLoss, RenamedCheckpoint, UnscaledLoss

__all__ = [
    "AlwaysAgrees",
    "AnswersInEnglish",
    "AnswersInFrench",
    "AppliedTwice",
    "Ballast",
    "BaseAgainstItself",
    "ChangedByte",
    "ChattyProse",
    "DeadModule",
    "DivergedTune",
    "Fault",
    "Forgets",
    "ForgetsAClass",
    "GivesTaskAnswers",
    "HalfAByteEach",
    "JudgePicksFirst",
    "LeakedRows",
    "Loops",
    "LostTune",
    "MakesThingsUp",
    "MaskedStopToken",
    "MisstatedRank",
    "NanLoss",
    "NeverClosesThought",
    "NeverStops",
    "NominalCapacity",
    "NonFiniteWeight",
    "OtherAdaptersSheet",
    "OtherBase",
    "OtherLock",
    "OverlongRows",
    "OversizedRank",
    "PaddedOutRows",
    "PaddedRank",
    "Refuses",
    "RenamedCheckpoint",
    "RenamedKeys",
    "RunsOn",
    "ScrambledAdapter",
    "ServedBase",
    "SkipsThinking",
    "StalledOptimizer",
    "StopAfterLoad",
    "StopsEarly",
    "TrainingRows",
    "UndeclaredQuantization",
    "UnmaskedPrompts",
    "UnregisteredWeights",
    "UnscaledLoss",
    "Untimed",
    "WrongWeights",
    "ZeroedAdapter",
]
