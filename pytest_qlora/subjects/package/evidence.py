"""A package's manifest, and the evidence from loading the package in a fresh interpreter."""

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
    """The class in which to load a multimodal base so that the adapter's keys match."""
    chat_template_kwargs: dict[str, Any] = sparse({})
    """The mode in which the adapter was judged. It should be served in the same mode."""
    dtype: str
    quantization: dict[str, Any] | None
    lora: dict[str, Any]
    libraries: dict[str, str]
    memory: MemoryTrace | None
    quality: dict[str, Quality]


class Replayed(Frozen):
    """One judged answer, and the answer that the reloaded package gave to the same prompt."""

    cohort: str
    line: int
    judged: Generation
    reloaded: Generation
    logit_gap: float = 0.0
    """At the first token that differs, how far the judged token's logit is now below the highest."""
    logit_noise: float = 0.0
    """How far that position's logits move when only the batch changes, and no less than their rounding."""

    @property
    def changed(self) -> bool:
        """Whether the answers differ by more than a tie.

        Two tied logits can each move by the noise, in opposite ways.
        """
        return self.judged.tokens != self.reloaded.tokens and not 0 < self.logit_noise * 2 >= self.logit_gap


class CleanLoad(Frozen):
    expected_files: dict[str, str]
    found_files: dict[str, str]
    expected_base: str
    found_base: str
    """The package is loaded only if the found files and base equal the expected ones."""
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
    """Stop after the first batch in which an answer changed."""
