"""Questions that only the training stack can answer."""

from typing import Any

from pytest_qlora.core.evidence.machine import Machine
from pytest_qlora.core.frozen import Frozen
from pytest_qlora.core.jobs.job import Job, ModelSpec


class MachineJob(Job[Machine]):
    runs = "pytest_qlora.worker.describe:machine"
    evidence = Machine
    uses_device = False


class Problems(Frozen):
    problems: list[str]


class LibraryTablesJob(Job[Problems]):
    runs = "pytest_qlora.worker.describe:library_problems"
    evidence = Problems
    uses_device = False

    tables: dict[str, dict[str, Any]]
    dpo: bool = False
    """Whether `[training]` passes to DPOConfig in place of SFTConfig."""


class Targets(Frozen):
    modules: list[list[str]]


class TargetsJob(Job[Targets]):
    """The modules and parameters that each of several LoRA configs adapts."""

    runs = "pytest_qlora.worker.describe:targets"
    evidence = Targets
    beside_engine = True
    uses_device = False

    model: ModelSpec
    configs: list[dict[str, Any]]
