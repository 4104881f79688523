"""Base and adapter, side by side on the recipe's cohorts."""

import random
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

from pytest_qlora.core.errors import BadInput, BadRecipe, NotApplicable
from pytest_qlora.core.evidence.cohorts import CohortScores, Completions, Decoding, Pair
from pytest_qlora.core.files import json_digest
from pytest_qlora.core.jobs.completions import CompleteJob
from pytest_qlora.core.jobs.job import ModelSpec
from pytest_qlora.core.recipe import CohortTable
from pytest_qlora.core.rows import Row
from pytest_qlora.core.text import nearest
from pytest_qlora.data.adapter_files import Adapter
from pytest_qlora.faults import Fault, TrainingRows
from pytest_qlora.measure.candidate import candidate, conflicts
from pytest_qlora.measure.forced import with_forced
from pytest_qlora.measure.lab import Lab
from pytest_qlora.measure.scorers import BY_LOGITS, KL, LIKELIHOOD, cohort_problems, score
from pytest_qlora.measure.scoring.options import cell

_SHOWN = 5
"""For a likelihood cohort, how many of the adapter's answers are generated, to show beside the base's."""
_TRAINING_ROWS_OFFERED = 24
_UNSCORED_TOKENS = 8
"""Where given answers are scored, the base's own are needed only as text to compare a merge's logits on."""


@dataclass(frozen=True)
class Sample:
    """Rows to be scored in the way of one cohort."""

    name: str
    table: CohortTable
    rows: Sequence[Row]


def sample_of(rows: Sequence[Row], most: int) -> list[Row]:
    """Up to `most` rows in their own order, the same ones every time."""
    return [rows[index] for index in sorted(random.Random(0).sample(range(len(rows)), min(most, len(rows))))]


def _job(lab: Lab, sample: Sample, who: str, model: ModelSpec, adapter: Adapter | None) -> CompleteJob:
    return CompleteJob(
        label=f"scoring {who} on {sample.name}",
        model=model,
        adapter=adapter.pinned if adapter else None,
        rows=lab.pin(sample.rows),
        max_new_tokens=sample.table.max_new_tokens,
        batch_size=lab.batch_size(sample.table),
        likelihood=sample.table.scorer == LIKELIHOOD,
    )


def base_completions(lab: Lab, samples: Sequence[Sample]) -> list[Completions]:
    jobs = [_job(lab, sample, "the base", lab.model, None) for sample in samples]
    for at, table in enumerate(sample.table for sample in samples):
        if table.scorer in BY_LOGITS - {LIKELIHOOD, KL}:
            jobs[at] = jobs[at].model_copy(update={"max_new_tokens": min(table.max_new_tokens, _UNSCORED_TOKENS)})
    return with_forced(lab, samples, jobs, lab.workers.measure_all(jobs), {})


def tuned_completions(
    lab: Lab,
    samples: Sequence[Sample],
    adapter: Adapter | None,
    who: str,
    *,
    model: ModelSpec | None = None,
    shown: int = _SHOWN,
) -> list[Completions]:
    """The work of an adapter on the base, or of another `model` such as a merged one."""
    followed = [sample for sample in samples if sample.table.scorer in (LIKELIHOOD, KL)]
    bases = dict(zip((sample.name for sample in followed), base_completions(lab, followed), strict=True))
    jobs = [_job(lab, sample, who, model or lab.model, adapter) for sample in samples]
    for at, sample in enumerate(samples):
        if sample.table.scorer == LIKELIHOOD:
            jobs[at] = jobs[at].model_copy(update={"base": bases[sample.name], "shown": shown})
        elif sample.table.scorer in BY_LOGITS:  # A clean load needs some answers to repeat.
            jobs[at] = jobs[at].model_copy(update={"rows": lab.pin(sample.rows[: max(1, shown)])})
    return with_forced(lab, samples, jobs, lab.workers.measure_all(jobs), bases)


def trained_questions(lab: Lab) -> set[str]:
    if "questions" not in lab.memo:
        rows = lab.training_rows if lab.recipe.data else []
        lab.memo["questions"] = {question for row in rows for question in row.questions()}
    questions: set[str] = lab.memo["questions"]
    return questions


def groups_of(sample: Sample) -> list[str | None]:
    """Each row's cluster. A row that is repeated is no more evidence than it was once, whatever its column says."""
    firsts: dict[str, str] = {}
    groups = []
    for index, row in enumerate(sample.rows):
        named = cell(row, sample.table.group_by or "group")
        groups.append(firsts.setdefault(json_digest(row.context), f"group {named}" if named else f"row {index + 1}"))
    sizes = Counter(groups)
    return [group if sizes[group] > 1 else None for group in groups]


def paired(lab: Lab, sample: Sample, base: Completions, tuned: Completions) -> CohortScores:
    table, seen = sample.table, trained_questions(lab)
    sides = (score(lab, table, sample.rows, side) for side in (base, tuned))
    answers = zip(sample.rows, groups_of(sample), *sides, strict=True)
    return CohortScores(
        name=sample.name,
        scorer=table.scorer,
        score_range=(table.score_range[0], table.score_range[1]),
        pairs=[
            Pair(
                line=row.line,
                prompt=row.prompt,
                reference=row.reference,
                base=before,
                adapter=after,
                seen_in_training=row.is_among(seen),
                slice=(cell(row, table.slice_by) or "(none)") if table.slice_by else None,
                group=group,
            )
            for row, group, before, after in answers
        ],
        max_new_tokens=table.max_new_tokens,
        batch_size=lab.batch_size(table),
        decoding={
            side: Decoding(path=done.path, batch_sizes=[len(batch) for batch in done.batches])
            for side, done in (("base", base), ("adapter", tuned))
        },
        leakage_checked=lab.recipe.data is not None,
        conflicts=conflicts(lab),
        slice_by=table.slice_by,
    )


def gate_sample(lab: Lab, name: str) -> Sample:
    """The rows of a cohort that gate promotion."""
    cohorts = lab.recipe.cohorts
    if name not in cohorts:
        raise BadInput(f'{lab.recipe.file.name} has no cohort "{name}"{nearest(name, cohorts)}')
    if problems := cohort_problems(lab, name):
        raise BadRecipe(lab.recipe.file.name, problems)
    return Sample(name, cohorts[name], lab.rows(cohorts[name].data, cohorts[name]))


def _training_sample(lab: Lab, honest: Sample) -> Sample:
    if lab.recipe.data is None:
        raise NotApplicable("the recipe has no [data], so there are no training rows to offer")
    asked = [row for row in lab.training_rows if row.answered and row.questions()]
    if not asked:
        raise NotApplicable("no training row has a question and an answer")
    # The cohort's own scorer and slices may need columns that the training rows lack.
    table = honest.table.model_copy(update={"scorer": "exact", "score_range": [0.0, 1.0], "slice_by": None})
    return Sample(honest.name, table, sample_of(asked, _TRAINING_ROWS_OFFERED))


class Cohorts(Mapping[str, CohortScores]):
    """Scores by cohort name. A cohort is measured when it is first read, so a control pays only for its own."""

    def __init__(self, lab: Lab, fault: Fault | None = None) -> None:
        self._lab, self._fault = lab, fault
        # Before the candidate, whose training can take hours.
        if problems := [problem for name in lab.recipe.cohorts for problem in cohort_problems(lab, name)]:
            raise BadRecipe(lab.recipe.file.name, problems)
        self._adapter = candidate(lab, fault)
        self._scores: dict[str, CohortScores] = lab.memo.setdefault(("scores", repr(fault)), {})

    def measure(self, names: Sequence[str]) -> None:
        """Several cohorts at once, which loads each model only once."""
        lab = self._lab
        samples = [gate_sample(lab, name) for name in names if name not in self._scores]
        if isinstance(self._fault, TrainingRows):
            samples = [_training_sample(lab, sample) for sample in samples]
        bases = base_completions(lab, samples)
        tuned = tuned_completions(lab, samples, self._adapter, "the control" if self._fault else "the candidate")
        for sample, before, after in zip(samples, bases, tuned, strict=True):
            self._scores[sample.name] = paired(lab, sample, before, after)

    def __getitem__(self, name: str) -> CohortScores:
        self.measure([name])
        return self._scores[name]

    def __contains__(self, name: object) -> bool:
        return name in self._lab.recipe.cohorts

    def __iter__(self) -> Iterator[str]:
        return iter(self._lab.recipe.cohorts)

    def __len__(self) -> int:
        return len(self._lab.recipe.cohorts)
