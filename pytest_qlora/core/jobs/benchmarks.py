"""Jobs that run a task of lm-evaluation-harness."""

from typing import Any

from pytest_qlora.core.frozen import Frozen
from pytest_qlora.core.jobs.job import Job, ModelSpec, Pinned, Place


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
    runs = "pytest_qlora.worker.benchmarks:find"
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
    runs = "pytest_qlora.worker.benchmarks:run"
    evidence = BenchmarkRows

    spec: BenchmarkSpec
    benchmark: Benchmark
    model: ModelSpec
    adapter: Pinned | None
    batch_size: int
    options: dict[str, Any]
    """Arguments for `lm_eval.simple_evaluate`."""
    chat_template_kwargs: dict[str, Any]
