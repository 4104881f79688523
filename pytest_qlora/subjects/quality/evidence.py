"""The answers of the base and the adapter with their scores, and the jobs that run lm-evaluation-harness."""

import math
from collections.abc import Sequence
from statistics import fmean
from typing import Any, Literal

from pytest_qlora.core.checking import Growing
from pytest_qlora.core.frozen import Frozen, sparse
from pytest_qlora.core.integrity import Pinned, Place
from pytest_qlora.core.reply import Reply
from pytest_qlora.core.text import count
from pytest_qlora.lab.evidence import Mode
from pytest_qlora.lab.jobs import Job, ModelSpec
from pytest_qlora.subjects.dataset.evidence import LEAKAGE_IN_TEXT
from pytest_qlora.subjects.quality.descriptions import HABIT


class Answer(Reply):
    """A reply with its score."""

    score: float
    text: str | None = None  # type: ignore[assignment]
    """None if no answer was generated, because only a likelihood was measured."""
    tokens: int = sparse(0)
    """How many tokens were generated."""
    measures: dict[str, float] = {}
    """The raw figures behind a score from logits: `nats` and `tokens`, or the `confidence` in a choice."""
    chosen_text: str | None = None
    """For a multiple-choice row, the choice that the model found likeliest."""
    answer_class: str | None = sparse(None)
    """The class that the answer names. None if the scorer reads no class, or the answer names none."""
    unknown_class: bool = sparse(False)
    """True if the answer names a class that no held-out or training row has."""
    valid_json: bool | None = sparse(None)
    fields: dict[str, bool] = sparse({})
    """For each field of a JSON reference, whether the answer has the same value in that field."""


class Pair(Frozen):
    """One row, with the scored answers of the base and of the adapter."""

    line: int
    prompt: str
    reference: str | None = None
    reference_class: str | None = sparse(None)
    base: Answer
    adapter: Answer
    seen_in_training: bool = False
    slice: str | None = None
    group: str | None = None
    """Rows with the same group are not independent. None if the row is in no group."""
    cohort: str | None = None
    """The cohort that the row came from. It is set only when rows of several cohorts are pooled."""
    past_context: bool = sparse(False)
    """True if the prompt alone fills the base's context window."""

    @property
    def delta(self) -> float:
        return self.adapter.score - self.base.score


class Decoding(Frozen):
    """How one model's answers were generated."""

    path: str
    """The way of generating: the fast path, plain `generate` with the reason for it, or a server."""
    batch_sizes: list[int]
    """Rows are batched longest prompt first, so these sizes determine which rows shared a batch."""


class Round(Frozen):
    number: int
    """Counted from 1."""
    of: int


STARTER_APPLIES_FROM = 0.30
"""The base must pass this share of a starter's rows. Otherwise there is too little to protect."""


class BaseTally(Frozen):
    """The base's score on a starter, over as many rounds as it took to tell whether the starter applies."""

    passed: float
    rows: int
    unfinished: int = sparse(0)
    """How many failed answers were cut before they were finished, and so might have passed with more tokens."""

    @property
    def applies(self) -> bool:
        # The negation makes a NaN score apply, so that the check reports it.
        return not self.passed + self.unfinished < STARTER_APPLIES_FROM * self.rows


class CohortScores(Growing):
    """The scores of the base and the adapter on one cohort or habit, paired by row."""

    name: str
    scorer: str
    score_range: tuple[float, float] = (0.0, 1.0)
    pairs: list[Pair]
    max_new_tokens: int
    """The most tokens that a reply could have, reasoning included."""
    mode: Mode | None = sparse(None)
    """None if the chat template has only one mode and the recipe sets none."""
    batch_size: int
    decoding: dict[str, Decoding] = {}
    leakage_checked: bool
    trained_on_text: bool = sparse(False)
    conflicts: list[str] = []
    """A message for each way in which the judged adapter contradicts the recipe."""
    slice_by: str | None = None
    round: Round | None = None
    """The last round whose rows are in `pairs`. None if all rows are scored at once."""
    starter: BaseTally | None = None
    class_field: str | None = sparse(None)
    """The field of a JSON answer that holds its class."""
    classes_without_reference: list[str] = sparse([])
    """Classes of the training rows that no held-out row has."""
    benchmark: dict[str, str] = sparse({})
    """For a task of lm-evaluation-harness: its name, lm-eval's version, and a digest of its config and documents."""
    single_purpose: bool = sparse(False)
    """True if this is general behaviour of a single-purpose adapter, so that a loss does not block promotion."""

    @property
    def title(self) -> str:
        return self.name

    @property
    def other_side(self) -> str:
        """The word that messages use for the model in each pair's `base`."""
        return "base"

    @property
    def caveats(self) -> list[str]:
        """The entries that these scores add to the receipt's "not verified" list."""
        unchecked = ["leakage of training rows into cohorts: the recipe has no [data]"] * (not self.leakage_checked)
        return unchecked + [LEAKAGE_IN_TEXT] * self.trained_on_text

    @property
    def habit(self) -> str | None:
        return self.scorer.removeprefix(HABIT) if self.scorer.startswith(HABIT) else None

    @property
    def has_more_rounds(self) -> bool:
        return self.round is not None and self.round.number < self.round.of

    @property
    def slices(self) -> dict[str, "CohortScores"]:
        """The scores for each value of the `slice_by` column. A check takes a slice just as it takes a cohort."""
        parts: dict[str, list[Pair]] = {}
        for pair in self.pairs:
            if pair.slice is not None:
                parts.setdefault(pair.slice, []).append(pair)
        return {value: self._slice(value, pairs) for value, pairs in parts.items() if self.slice_by}

    def _slice(self, value: str, pairs: list[Pair]) -> "CohortScores":
        def next_round(_: Sequence[str]) -> CohortScores:
            return (self.with_more_rows([self.name]) or self).slices[value]

        part = self.model_copy(update={"name": f"{self.name}[{value}]", "pairs": pairs, "slice_by": None})
        return part.continued_by(next_round if self._next_round else None)

    @property
    def held_out(self) -> list[Pair]:
        return [pair for pair in self.pairs if not pair.seen_in_training]

    @property
    def base_score(self) -> float:
        return fmean([pair.base.score for pair in self.held_out] or [math.nan])

    @property
    def adapter_score(self) -> float:
        return fmean([pair.adapter.score for pair in self.held_out] or [math.nan])


class Baseline(Frozen):
    """Another adapter, or the base with a prompt, that the candidate is compared with instead of the plain base."""

    kind: Literal["promoted", "adapter", "few-shot"]
    name: str
    """The name of the adapter's folder, or "few-shot". For the promoted adapter this is its version."""
    weights_sha256: str | None = None
    base_fingerprint: str
    base_assumed: bool = False
    """True if the base that the adapter records was not found, so that the adapter ran on the recipe's base."""
    instructions_text: str | None = None
    example_lines: list[int] = []
    examples_from: Literal["training", "task"] | None = None

    def __str__(self) -> str:
        if self.kind == "few-shot":
            return f"the base with instructions and {count(len(self.example_lines), 'example')}"
        return f"the promoted {self.name}" if self.kind == "promoted" else self.name


class BaselineScores(CohortScores):
    """The scores of a baseline and of the candidate. The baseline's answers are in each pair's `base`."""

    baseline: Baseline

    @property
    def title(self) -> str:
        return f"{self.name} against {self.baseline}"

    @property
    def other_side(self) -> str:
        return "baseline"

    @property
    def caveats(self) -> list[str]:
        assumed = f"the base of {self.baseline}: its recorded base was not found, so it ran on the recipe's base"
        return super().caveats + [assumed] * self.baseline.base_assumed


class BenchmarkSpec(Frozen):
    """The recipe's settings for finding a task of lm-evaluation-harness."""

    task: str
    """A task's name, or the path of a YAML file or of a folder, as written in the recipe."""
    root: Place
    """The folder that relative paths in the recipe and in the task start from."""
    include_path: str | None
    data: str | None
    trust_remote_code: bool


class Benchmark(Frozen):
    """A task of lm-evaluation-harness that has been found and loaded."""

    name: str
    digest: str
    """A digest of lm-eval's version, the task's config and its documents."""
    version: str
    files: list[str]
    """The task's YAML files, and the Python files beside them."""
    metrics: list[str]
    """The metrics that are a mean over rows and where higher is better, each as "metric,filter"."""


class FindBenchmarkJob(Job[Benchmark]):
    runs = "pytest_qlora.subjects.quality.worker:find"
    evidence = Benchmark
    uses_device = False

    spec: BenchmarkSpec
    may_download: bool
    run: str
    """A new value in each run, which bypasses the cache. No cache key could name the files that a task reads."""


class BenchmarkRow(Frozen):
    """One model's result on one document of a benchmark."""

    task: str
    document: int
    prompt: str
    reference: str
    texts: list[str]
    """The document's prompt and text fields. They are compared with the training questions to find leakage."""
    said: str | None
    """The generated answer. None if the task generates nothing."""
    choices: dict[str, float]
    """The log-likelihood of each choice."""
    metrics: dict[str, float]


class BenchmarkRows(Frozen):
    rows: list[BenchmarkRow]
    finite: bool
    """Whether all the model's logits were finite."""


class BenchmarkJob(Job[BenchmarkRows]):
    runs = "pytest_qlora.subjects.quality.worker:run"
    evidence = BenchmarkRows

    spec: BenchmarkSpec
    benchmark: Benchmark
    model: ModelSpec
    adapter: Pinned | None
    batch_size: int
    options: dict[str, Any]
    """Arguments for `lm_eval.simple_evaluate`."""
    chat_template_kwargs: dict[str, Any]
