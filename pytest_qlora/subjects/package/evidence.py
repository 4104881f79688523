"""A package's manifest, and what a fresh interpreter found in the package."""

from typing import Any, Literal

from pytest_qlora.core.frozen import Frozen, sparse
from pytest_qlora.core.integrity import Pinned
from pytest_qlora.core.rows import Row
from pytest_qlora.engine.evidence import Generation
from pytest_qlora.lab.evidence import BaseIdentity
from pytest_qlora.lab.jobs import Job, ModelSpec
from pytest_qlora.subjects.memory.evidence import MemoryTrace


class Quality(Frozen):
    scorer: str
    rows: int
    base_score: float
    adapter_score: float


class Manifest(Frozen):
    format: Literal[1] = 1
    files: dict[str, str]
    """SHA-256 of every other file of the package."""
    base: BaseIdentity
    model_class: str | None = sparse(None)
    """The class to load a multimodal base as, so that the adapter's keys bind."""
    chat_template_kwargs: dict[str, Any] = sparse({})
    """The mode in which it was judged, and is to be served."""
    dtype: str
    quantization: dict[str, Any] | None
    lora: dict[str, Any]
    libraries: dict[str, str]
    memory: MemoryTrace | None
    quality: dict[str, Quality]


class Replayed(Frozen):
    cohort: str
    line: int
    judged: Generation
    reloaded: Generation
    logit_gap: float = 0.0
    """Where the two first part, how far the judged token now lies below the best."""
    logit_noise: float = 0.0
    """How far that position's logits move when only the batch changes, and no less than their rounding."""

    @property
    def changed(self) -> bool:
        """By more than a tie. Each of two tied logits can move by the noise, in opposite directions."""
        return self.judged.tokens != self.reloaded.tokens and not 0 < self.logit_noise * 2 >= self.logit_gap


class CleanLoad(Frozen):
    expected_files: dict[str, str]
    found_files: dict[str, str]
    expected_base: str
    found_base: str
    """Nothing is loaded unless these four agree."""
    key_problems: list[str] = []
    replayed: list[Replayed] = []


class JudgedAnswer(Frozen):
    cohort: str
    row: Row
    generation: Generation


class CleanLoadJob(Job[CleanLoad]):
    runs = "pytest_qlora.subjects.package.worker:clean_load"
    evidence = CleanLoad
    stack = "plain"

    model: ModelSpec
    package: Pinned
    expected_files: dict[str, str]
    expected_base: str
    answers: list[JudgedAnswer]
    batch_size: int
    until_a_change: bool = False
