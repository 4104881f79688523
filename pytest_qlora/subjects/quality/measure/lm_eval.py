"""Scores the cohorts that are tasks of lm-evaluation-harness."""

import importlib.util
import math
import os
import uuid
from collections import Counter
from collections.abc import Iterator
from pathlib import Path

from pytest_qlora.core.errors import BadInput
from pytest_qlora.core.recipe import CohortTable
from pytest_qlora.core.rows import Row
from pytest_qlora.data.adapter_files import Adapter
from pytest_qlora.lab.candidate import conflicts
from pytest_qlora.lab.lab import Lab, cached_on_the_lab
from pytest_qlora.subjects.quality.descriptions import LM_EVAL
from pytest_qlora.subjects.quality.evidence import (
    Answer,
    BaseTally,
    Benchmark,
    BenchmarkJob,
    BenchmarkRow,
    BenchmarkRows,
    BenchmarkSpec,
    CohortScores,
    FindBenchmarkJob,
    Pair,
)
from pytest_qlora.subjects.quality.measure.samples import trained_questions

_BATCH_SIZE = 8
"""The default is small, because lm-eval keeps the logits of every position of a batch in memory."""
_SHORTEST_QUESTION = 20
"""In characters. A shorter field of a document, such as its subject, could equal a training question by chance."""


def benchmark_problems(lab: Lab, table: CohortTable) -> Iterator[str]:
    """Yield each problem with a benchmark cohort's settings that can be found without importing lm-eval."""
    if importlib.util.find_spec("lm_eval") is None:
        yield "lm_eval: lm-evaluation-harness is not installed; install the extra: pytest-qlora[lm-eval]"
    if table.include_path and not lab.recipe.path(table.include_path).is_dir():
        yield f"include_path: no such folder: {table.include_path}"
    if table.data and not lab.recipe.path(table.data).is_file():
        yield f"data: no such file: {table.data}"
    if table.chat_template_kwargs and not table.apply_chat_template:
        yield "chat_template_kwargs: can have no effect without apply_chat_template = true"


def find_benchmark(lab: Lab, name: str) -> tuple[Benchmark, str]:
    """Return the cohort's lm-eval task and the metric that scores it. This downloads the data set if needed."""
    table, benchmark = lab.recipe.cohorts[name], _load_benchmark(lab, name)
    for file in map(Path, benchmark.files):
        if file.is_relative_to(root := lab.recipe.root.resolve()) and "site-packages" not in file.parts:
            lab.note_input(file.relative_to(root).as_posix())
    lab.note_input(table.data)
    for metric in benchmark.metrics:
        if table.metric in (None, metric, metric.partition(",")[0]):
            return benchmark, metric
    usable = f"use one of {'; '.join(benchmark.metrics)}" if benchmark.metrics else "it has none"
    raise BadInput(
        f"cohorts.{name}.metric: {benchmark.name} needs a metric that is a mean over rows "
        f"and where higher is better; {usable}"
    )


def benchmark_scores(
    lab: Lab, name: str, adapter: Adapter, who: str, other: tuple[Lab, Adapter] | None = None
) -> CohortScores:
    """Score `adapter` on a benchmark, paired with the base or with the `other` adapter on that adapter's own base."""
    table, (benchmark, metric) = lab.recipe.cohorts[name], find_benchmark(lab, name)
    before = (
        _run_benchmark(lab, name, *other, "the baseline") if other else _run_benchmark(lab, name, lab, None, "the base")
    )
    after = _run_benchmark(lab, name, lab, adapter, who)
    if [row.texts for row in before.rows] != [row.texts for row in after.rows]:
        raise BadInput(f"{benchmark.name} gave different documents on its second run, so its rows cannot be paired")
    trained = trained_questions(lab)
    several, times = len({row.task for row in after.rows}) > 1, Counter(tuple(row.texts) for row in after.rows)
    firsts = {tuple(row.texts): at for at, row in reversed(list(enumerate(after.rows)))}
    pairs = [
        Pair(
            line=at + 1,
            prompt=row.prompt,
            reference=row.reference,
            base=_scored_answer(theirs, metric, table, finite=before.finite),
            adapter=_scored_answer(row, metric, table, finite=after.finite),
            seen_in_training=any(
                _as_question(text) in trained for text in row.texts if len(text) >= _SHORTEST_QUESTION
            ),
            slice=row.task if several else None,
            group=f"row {firsts[tuple(row.texts)] + 1}" if times[tuple(row.texts)] > 1 else None,
        )
        for at, (theirs, row) in enumerate(zip(before.rows, after.rows, strict=True))
    ]
    low, high = table.score_range
    passed = sum((pair.base.score - low) / (high - low) for pair in pairs)
    return CohortScores(
        name=name,
        scorer=f"{LM_EVAL}{metric.removesuffix(',none')}",
        score_range=(low, high),
        pairs=pairs,
        max_new_tokens=0,
        batch_size=table.batch_size or _BATCH_SIZE,
        leakage_checked=lab.recipe.data is not None,
        conflicts=conflicts(lab),
        slice_by="task" if several else None,
        starter=BaseTally(passed=passed, rows=len(pairs)) if table.starter and not other else None,
        benchmark={"task": benchmark.name, "lm_eval": benchmark.version, "digest": benchmark.digest},
    )


def _spec(lab: Lab, table: CohortTable) -> BenchmarkSpec:
    return BenchmarkSpec(
        task=table.lm_eval or "",
        root=lab.recipe.root,
        include_path=table.include_path,
        data=table.data or None,
        trust_remote_code=lab.recipe.base.trust_remote_code,
    )


@cached_on_the_lab
def _load_benchmark(lab: Lab, name: str) -> Benchmark:
    offline = any(
        os.environ.get(f"HF_{what}_OFFLINE", "").upper() in ("1", "ON", "YES", "TRUE") for what in ("HUB", "DATASETS")
    )
    spec = _spec(lab, lab.recipe.cohorts[name])
    job = FindBenchmarkJob(label=f"cohorts.{name}.lm_eval", spec=spec, may_download=not offline, run=uuid.uuid4().hex)
    return lab.workers.measure(job)


def _run_benchmark(lab: Lab, name: str, runs_on: Lab, adapter: Adapter | None, who: str) -> BenchmarkRows:
    """Run the benchmark on the base of `runs_on`, with `adapter` attached if there is one."""
    table = lab.recipe.cohorts[name]
    mode = (runs_on.mode.chat_template_kwargs if runs_on.mode else {}) if table.apply_chat_template else {}
    job = BenchmarkJob(
        label=f"scoring {who} on {name} with lm-eval",
        spec=_spec(lab, table),
        benchmark=find_benchmark(lab, name)[0],
        model=runs_on.model,
        adapter=adapter and adapter.pinned,
        batch_size=table.batch_size or _BATCH_SIZE,
        options=table.model_dump(include={"limit", "num_fewshot", "apply_chat_template", "gen_kwargs"}),
        chat_template_kwargs=mode | (table.chat_template_kwargs or {}),
    )
    return lab.workers.measure(job)


def _scored_answer(row: BenchmarkRow, metric: str, table: CohortTable, *, finite: bool) -> Answer:
    """Turn one document's result into a scored answer. The score is NaN if the logits were not finite."""
    score, (low, high) = row.metrics.get(metric), table.score_range
    if score is None or not (low <= score <= high or math.isnan(score)):
        raise BadInput(
            f"{metric} of {row.task}, document {row.document}, is {score}, and not a number in {low:g} to {high:g}; "
            "choose another metric, or set score_range"
        )
    by_length = metric.startswith("acc_norm,")
    chosen = max(row.choices, key=lambda text: row.choices[text] / (len(text) or 1 if by_length else 1), default=None)
    finite = finite and not any(map(math.isnan, row.choices.values()))
    return Answer(score=score if finite else math.nan, text=row.said, chosen_text=chosen)


def _as_question(text: str) -> Row:
    return Row(messages=[{"role": "user", "content": text}])
