"""What base and adapter answered, and how it scored."""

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
    """None where only a likelihood was measured."""
    tokens: int = sparse(0)
    """How many were generated."""
    measures: dict[str, float] = {}
    """What the score was made from: `nats` and `tokens`, or the `confidence` in a choice."""
    chosen_text: str | None = None
    """The likeliest of a multiple-choice row's choices."""
    answer_class: str | None = sparse(None)
    """The class that it names. None where the scorer reads no class, or the answer has none to read."""
    unknown_class: bool = sparse(False)
    """It names a class that no held-out or training row has."""
    valid_json: bool | None = sparse(None)
    fields: dict[str, bool] = sparse({})
    """For each field of a JSON reference, whether the answer has the same value there."""


class Pair(Frozen):
    line: int
    prompt: str
    reference: str | None = None
    reference_class: str | None = sparse(None)
    base: Answer
    adapter: Answer
    seen_in_training: bool = False
    slice: str | None = None
    group: str | None = None
    """Rows that share it are not independent. None where the row stands alone."""
    cohort: str | None = None
    """Whose row it is, where the rows of several cohorts are pooled."""
    past_context: bool = sparse(False)
    """Its prompt alone takes all the base's positions."""

    @property
    def delta(self) -> float:
        return self.adapter.score - self.base.score


class Decoding(Frozen):
    path: str
    """The fast path, or plain `generate` with the reason."""
    batch_sizes: list[int]
    """Rows are taken longest prompt first, so the sizes fix the batches."""


class Round(Frozen):
    number: int
    """From 1."""
    of: int


STARTER_APPLIES_FROM = 0.30
"""The share of a starter that the base must pass, for there to be something to protect."""


class BaseTally(Frozen):
    """How the base alone did on a starter, over as many rounds as it took to tell whether the starter applies."""

    passed: float
    rows: int
    unfinished: int = sparse(0)
    """Failed rows that were cut on their way to an answer, and so may yet be passed."""

    @property
    def applies(self) -> bool:
        # A score that is not finite is for the check.
        return not self.passed + self.unfinished < STARTER_APPLIES_FROM * self.rows


class CohortScores(Growing):
    name: str
    scorer: str
    score_range: tuple[float, float] = (0.0, 1.0)
    pairs: list[Pair]
    max_new_tokens: int
    """The ceiling of a reply, reasoning included."""
    mode: Mode | None = sparse(None)
    """None where the template has one mode only, and nothing was set."""
    batch_size: int
    decoding: dict[str, Decoding] = {}
    leakage_checked: bool
    trained_on_text: bool = sparse(False)
    conflicts: list[str] = []
    """Where the judged adapter contradicts the recipe."""
    slice_by: str | None = None
    round: Round | None = None
    """The last round whose rows are in `pairs`. None where all rows are scored at once."""
    starter: BaseTally | None = None
    class_field: str | None = sparse(None)
    """The field of a JSON answer that holds its class."""
    classes_without_reference: list[str] = sparse([])
    """Classes of the training rows that no held-out row has."""
    benchmark: dict[str, str] = sparse({})
    """For a task of lm-evaluation-harness: its name, lm-eval's version, and a digest of its config and documents."""
    single_purpose: bool = sparse(False)
    """It is general behaviour, which the recipe does not require of this adapter."""

    @property
    def title(self) -> str:
        return self.name

    @property
    def other_side(self) -> str:
        """What each pair's `base` is called."""
        return "base"

    @property
    def caveats(self) -> list[str]:
        """What these scores leave unverified."""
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
        """The rows of each value of the `slice_by` column, as cohorts that any check takes."""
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
    """What the candidate is compared with, in the base's place."""

    kind: Literal["promoted", "adapter", "few-shot"]
    name: str
    """The adapter's folder, which for the promoted one is its version."""
    weights_sha256: str | None = None
    base_fingerprint: str
    base_assumed: bool = False
    """The base that the adapter records was not found, so it ran on the recipe's."""
    instructions_text: str | None = None
    example_lines: list[int] = []
    examples_from: Literal["training", "task"] | None = None

    def __str__(self) -> str:
        if self.kind == "few-shot":
            return f"the base with instructions and {count(len(self.example_lines), 'example')}"
        return f"the promoted {self.name}" if self.kind == "promoted" else self.name


class BaselineScores(CohortScores):
    """A baseline, which stands in each pair's `base`, beside the candidate."""

    baseline: Baseline

    @property
    def title(self) -> str:
        return f"{self.name} against {self.baseline}"

    @property
    def other_side(self) -> str:
        return "baseline"

    @property
    def caveats(self) -> list[str]:
        assumed = f"the base of {self.baseline}: the one that it records was not found, so it ran on the recipe's"
        return super().caveats + [assumed] * self.baseline.base_assumed


class BenchmarkSpec(Frozen):
    task: str
    """A name, or the path of a YAML file or of a folder, as the recipe has it."""
    root: Place
    """Where the recipe's and the task's relative paths start."""
    include_path: str | None
    data: str | None
    trust_remote_code: bool


class Benchmark(Frozen):
    """A task as it was found."""

    name: str
    digest: str
    """Of lm-eval's version, the task's config and its documents."""
    version: str
    files: list[str]
    """Its YAML files, and the code beside them."""
    metrics: list[str]
    """Those that are a mean over rows and better when higher, as "metric,filter"."""


class FindBenchmarkJob(Job[Benchmark]):
    runs = "pytest_qlora.subjects.quality.worker:find"
    evidence = Benchmark
    uses_device = False

    spec: BenchmarkSpec
    may_download: bool
    run: str
    """Different in each run: only the task itself knows which files it reads, so no cache key could name them."""


class BenchmarkRow(Frozen):
    task: str
    document: int
    prompt: str
    reference: str
    texts: list[str]
    """The document's own text, in which a training question is looked for."""
    said: str | None
    """What was generated."""
    choices: dict[str, float]
    """The log-likelihood of each."""
    metrics: dict[str, float]


class BenchmarkRows(Frozen):
    rows: list[BenchmarkRow]
    finite: bool
    """Whether all logits were."""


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
