"""The `Recipe` model, with those of its tables that are about neither evaluation nor shipping."""

import re
from datetime import date
from pathlib import Path
from typing import Any, Literal, Self

from pydantic import Field, PositiveFloat, PositiveInt, PrivateAttr, field_validator, model_validator

from pytest_qlora.core.cards import Card, find_card
from pytest_qlora.core.paths import RECIPE_FILE
from pytest_qlora.core.recipe.evaluation import CohortTable, JudgeTable, ReviewTable, ScoringTable
from pytest_qlora.core.recipe.shipping import MergeTable, ServingTable
from pytest_qlora.core.recipe.sources import DataTable, Table, TemplateKwargs
from pytest_qlora.core.units import parse_size

Dtype = Literal["bfloat16", "float16", "float32"]

LIBRARY_TABLES = ("quantization", "lora", "training")
"""The tables that are passed to BitsAndBytesConfig, LoraConfig and SFTConfig, with those libraries' key names."""
PATH_KEY = re.compile(
    r"(base|judge)\.model|(adapter|merge)\.path|trainer\.build|environment\.lock|receipt\.releases|review\.folder"
    r"|(data|judge|review|cohorts\..*)\.(train|validation|data|scorer|json_schema|lm_eval|include_path)"
    r"|(training|lora)\.(.*_(path|dir|file)|deepspeed|fsdp_config|accelerator_config)",
    re.DOTALL,
)
"""Matches each key, written as `table.key`, whose value may be a path."""


class BaseTable(Table):
    model: str = Field(min_length=1)
    revision: str | None = None
    subfolder: str | None = Field(None, min_length=1)
    """Where the model lies within its Hub repository or its folder."""
    dtype: Dtype | None = None
    attn_implementation: str | None = None
    trust_remote_code: bool = False
    use_kernels: bool = False
    plain_generate: bool = False
    """Generate with transformers' own `generate` everywhere, and never with the faster engine."""
    chat_template_kwargs: TemplateKwargs | None = None
    """The mode in which the model is trained and will be served, such as `{ enable_thinking = false }`."""
    template_date: str | None = None
    """The date, such as "2026-01-31", that a chat template gets when it asks for today's date."""

    @field_validator("template_date")
    @classmethod
    def _is_a_day(cls, day: str | None) -> str | None:
        return day and date.fromisoformat(day).isoformat()


class TrainerTable(Table):
    build: str


class AdapterTable(Table):
    path: str


class ProbeTable(Table):
    steps: PositiveInt = 16
    ranks: list[PositiveInt] | None = None
    seeds: list[int] | None = Field(None, min_length=1)
    cohort: str | None = None
    rows: PositiveInt = 100


class TargetTable(Table):
    gpu: str | None = None
    capacity: str | None = None
    expandable_segments: bool = False

    @field_validator("gpu")
    @classmethod
    def _is_known(cls, name: str) -> str:
        return find_card(name).name

    @field_validator("capacity")
    @classmethod
    def _is_a_size(cls, size: str) -> str:
        if parse_size(size) <= 0:
            raise ValueError("must be above zero")
        return size

    @property
    def card(self) -> Card | None:
        return find_card(self.gpu) if self.gpu else None

    @property
    def usable_bytes(self) -> int | None:
        """The target's memory, or None if the target is the machine that runs the contracts."""
        if self.capacity:
            return parse_size(self.capacity)
        return self.card.usable_bytes if self.card else None


class EnvironmentTable(Table):
    lock: str | None = None


class ReceiptTable(Table):
    examples: bool = True
    """False leaves the text of rows and answers out of the receipt, and so out of its reports."""
    releases: str = Field("qlora-out/releases", min_length=1)
    """The folder in which `qlora promote` stores releases."""


class GateTable(Table):
    require: list[str] = Field(default_factory=list)
    waive: dict[str, str] = Field(default_factory=dict)
    single_purpose: bool = False
    """The adapter will serve only its task, so a loss of general behaviour is shown but does not block promotion."""
    stall_seconds: PositiveFloat = 1800

    @model_validator(mode="after")
    def _waivers_make_sense(self) -> Self:
        problems = [f'"{name}" is both required and waived' for name in self.waive if name in self.require]
        problems += [f'the waiver of "{name}" needs a reason' for name, why in self.waive.items() if not why.strip()]
        if problems:
            raise ValueError("; ".join(problems))
        return self


class Recipe(Table):
    base: BaseTable
    quantization: dict[str, Any] | None = None
    lora: dict[str, Any] | None = None
    training: dict[str, Any] | None = None
    trainer: TrainerTable | None = None
    data: DataTable | None = None
    adapter: AdapterTable | None = None
    cohorts: dict[str, CohortTable] = Field(default_factory=dict)
    scoring: ScoringTable | None = None
    probe: ProbeTable = ProbeTable()
    target: TargetTable = TargetTable()
    environment: EnvironmentTable = EnvironmentTable()
    judge: JudgeTable | None = None
    review: ReviewTable | None = None
    receipt: ReceiptTable = ReceiptTable()
    merge: MergeTable = MergeTable()
    serving: ServingTable = ServingTable()
    gate: GateTable = GateTable()

    _file: Path = PrivateAttr(RECIPE_FILE)

    @property
    def file(self) -> Path:
        return self._file

    @property
    def root(self) -> Path:
        """The folder that the recipe's paths are relative to."""
        return self._file.parent

    @property
    def task(self) -> str | None:
        """The name of the cohort that the adapter was trained for, or None if the recipe does not say."""
        return "task" if "task" in self.cohorts else self.probe.cohort

    @property
    def row_cohorts(self) -> dict[str, CohortTable]:
        """The cohorts that are files of rows, and not benchmarks of lm-evaluation-harness."""
        return {name: table for name, table in self.cohorts.items() if not table.lm_eval}

    def is_general(self, cohort: str) -> bool:
        """Whether a cohort is about something other than the task."""
        return cohort != self.task and self.cohorts[cohort].habits

    def at(self, file: Path) -> Self:
        """Return a copy of the recipe whose paths are relative to the folder of `file`."""
        placed = self.model_copy()
        placed._file = file.absolute()
        return placed

    def path(self, relative: str) -> Path:
        return self.root / Path(relative).expanduser()
