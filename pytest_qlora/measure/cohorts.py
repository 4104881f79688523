"""Base and adapter, side by side on the recipe's cohorts."""

import functools
import math
from collections.abc import Callable, Iterator, Mapping, Sequence

from pytest_qlora.core.errors import BadRecipe, NotApplicable
from pytest_qlora.core.evidence.cohorts import (
    STARTER_APPLIES_FROM,
    BaseTally,
    CohortScores,
    Completions,
    Decoding,
    Mode,
    Pair,
)
from pytest_qlora.core.jobs.completions import Awaited, CompleteJob
from pytest_qlora.core.jobs.job import ModelSpec
from pytest_qlora.core.measures import BY_LOGITS
from pytest_qlora.core.recipe import CohortTable
from pytest_qlora.data.adapter_files import Adapter
from pytest_qlora.faults import Fault, TrainingRows
from pytest_qlora.measure.benchmarks import benchmark_scores, find_benchmark
from pytest_qlora.measure.candidate import candidate, conflicts
from pytest_qlora.measure.forced import with_forced
from pytest_qlora.measure.lab import Lab
from pytest_qlora.measure.samples import Sample, gate_sample, groups_of, sample_of, trained_questions
from pytest_qlora.measure.scorers import KL, LIKELIHOOD, cohort_classes, cohort_problems, described, score
from pytest_qlora.measure.scoring.options import cell
from pytest_qlora.measure.steering import steering_for
from pytest_qlora.stats.bounded import bounded_mean_interval

_AWAITED: dict[str, Awaited] = {
    "contains": "mention",
    "number": "end",
    "json": "json",
    "json_schema": "json",
    "json_match": "json",
}
_SHOWN = 5
"""For a likelihood cohort, how many of the adapter's answers are generated, to show beside the base's."""
_TRAINING_ROWS_OFFERED = 24
_UNSCORED_TOKENS = 8
"""Where given answers are scored, the base's own are needed only as text to compare a merge's logits on."""


def _job(lab: Lab, sample: Sample, who: str, model: ModelSpec, adapter: Adapter | None) -> CompleteJob:
    table = sample.table
    reads_answers = table.scorer not in BY_LOGITS
    return CompleteJob(
        label=f"scoring {who} on {sample.name}",
        model=model,
        adapter=adapter.pinned if adapter else None,
        rows=lab.pin(sample.rows),
        max_new_tokens=table.ceiling if reads_answers else table.answer_room,
        answer_tokens=table.answer_room if reads_answers else None,
        fits_references=reads_answers and not (table.answer_tokens or table.max_new_tokens),
        awaits=_AWAITED.get(table.scorer, "reference"),
        batch_size=lab.batch_size(table),
        likelihood=table.scorer == LIKELIHOOD,
    )


def _round_by_round(samples: Sequence[Sample], work: Callable[[list[Sample]], list[Completions]]) -> list[Completions]:
    parts = [sample.parts() for sample in samples]
    done = iter(work([part for each in parts for part in each]))
    return [functools.reduce(Completions.followed_by, [next(done) for _ in each]) for each in parts]


def base_completions(lab: Lab, samples: Sequence[Sample]) -> list[Completions]:
    return _round_by_round(samples, functools.partial(_of_the_base, lab))


def _of_the_base(lab: Lab, samples: Sequence[Sample]) -> list[Completions]:
    jobs = [_job(lab, sample, "the base", lab.model, None) for sample in samples]
    for at, table in enumerate(sample.table for sample in samples):
        if table.scorer in BY_LOGITS - {LIKELIHOOD, KL}:
            jobs[at] = jobs[at].model_copy(update={"max_new_tokens": min(table.answer_room, _UNSCORED_TOKENS)})
    return with_forced(lab, samples, jobs, lab.workers.measure_all(jobs), {})


def tuned_completions(
    lab: Lab,
    samples: Sequence[Sample],
    adapter: Adapter | None,
    who: str,
    *,
    model: ModelSpec | None = None,
    shown: int = _SHOWN,
    fault: Fault | None = None,
) -> list[Completions]:
    """The work of an adapter on the base, or of another `model` such as a merged one.

    A `fault` of behaviour is planted in what it generates.
    """
    return _round_by_round(samples, lambda parts: _of_a_tune(lab, parts, adapter, who, model, shown, fault))


def _of_a_tune(
    lab: Lab,
    samples: Sequence[Sample],
    adapter: Adapter | None,
    who: str,
    model: ModelSpec | None,
    shown: int,
    fault: Fault | None,
) -> list[Completions]:
    followed = [sample for sample in samples if sample.table.scorer in (LIKELIHOOD, KL)]
    bases = dict(zip((sample.name for sample in followed), base_completions(lab, followed), strict=True))
    jobs = [_job(lab, sample, who, model or lab.model, adapter) for sample in samples]
    for at, sample in enumerate(samples):
        if sample.table.scorer == LIKELIHOOD:
            jobs[at] = jobs[at].model_copy(update={"base": bases[sample.name], "shown": shown})
        elif sample.table.scorer in BY_LOGITS:  # A clean load needs some answers to repeat.
            jobs[at] = jobs[at].model_copy(update={"rows": lab.pin(sample.rows[: max(1, shown)])})
        else:
            jobs[at] = jobs[at].model_copy(update={"steering": steering_for(lab, fault, sample)})
    return with_forced(lab, samples, jobs, lab.workers.measure_all(jobs), bases)


def mode_of_cohort(lab: Lab, table: CohortTable) -> Mode | None:
    if not table.chat_template_kwargs:
        return lab.mode
    shared = lab.mode.chat_template_kwargs if lab.mode else {}
    return Mode(chat_template_kwargs=shared | table.chat_template_kwargs, given_by="recipe")


def paired(lab: Lab, sample: Sample, base: Completions, tuned: Completions) -> CohortScores:
    table, seen = sample.table, trained_questions(lab)
    sides = (score(lab, table, sample.rows, side) for side in (base, tuned))
    answers = zip(sample.rows, groups_of(sample), *sides, strict=True)
    classes = cohort_classes(lab, table)
    asked = (
        {classes.of(row.reference or "") for row in lab.rows(table.data, table) if row not in seen}
        if classes
        else set()
    )
    return CohortScores(
        name=sample.name,
        scorer=table.scorer,
        score_range=(table.score_range[0], table.score_range[1]),
        pairs=[
            Pair(
                line=row.line,
                prompt=row.prompt,
                reference=row.reference,
                reference_class=classes.of(row.reference) if classes and row.reference else None,
                base=described(before, row, table.scorer, classes),
                adapter=described(after, row, table.scorer, classes),
                seen_in_training=row in seen,
                slice=(cell(row, table.slice_by) or "(none)") if table.slice_by else None,
                group=group,
                past_context=base.generations[at].past_context if at in base.generations else False,
            )
            for at, (row, group, before, after) in enumerate(answers)
        ],
        max_new_tokens=table.answer_room if table.scorer in BY_LOGITS else table.ceiling,
        mode=mode_of_cohort(lab, table),
        batch_size=lab.batch_size(table),
        decoding={
            side: Decoding(path=done.path, batch_sizes=[len(batch) for batch in done.batches])
            for side, done in (("base", base), ("adapter", tuned))
        },
        leakage_checked=lab.recipe.data is not None,
        trained_on_text=seen.has_texts,
        conflicts=conflicts(lab),
        slice_by=table.slice_by,
        round=sample.round,
        class_field=classes.field if classes else None,
        classes_without_reference=[name for name in classes.trained if name not in asked] if classes else [],
    )


def base_tally(lab: Lab, sample: Sample) -> BaseTally | None:
    """For a starter: the base's score, over further rounds for as long as it is unclear whether the starter applies."""
    if not sample.table.starter:
        return None
    lowest, highest = sample.table.score_range
    for number in range(1, sample.round_count + 1):
        part = sample.through(number)
        answers = score(lab, part.table, part.rows, base_completions(lab, [part])[0])
        shares = [(answer.score - lowest) / (highest - lowest) for answer in answers]
        if math.isnan(sum(shares)):
            break
        low, high = bounded_mean_interval(shares, 0, 1)
        if not low < STARTER_APPLIES_FROM <= high:
            break
    cut = sum(answer.unfinished and answer.score < highest for answer in answers)
    return BaseTally(passed=sum(shares), rows=len(shares), unfinished=cut)


def applicable_samples(lab: Lab) -> list[Sample]:
    """Every cohort, but for the starters that the base fails."""
    samples = [gate_sample(lab, name) for name in lab.recipe.row_cohorts]
    base_completions(lab, [sample.through(1) for sample in samples])  # On one load.
    return [sample for sample in samples if (tally := base_tally(lab, sample)) is None or tally.applies]


def _training_sample(lab: Lab, honest: Sample) -> Sample:
    if lab.recipe.data is None:
        raise NotApplicable("the recipe has no [data], so there are no training rows to offer")
    asked = [row for row in lab.training_rows if row.answered and row.question]
    if not asked:
        raise NotApplicable("no training row has a question and an answer")
    # The cohort's own scorer and slices may need columns that the training rows lack.
    plain = {"scorer": "exact", "score_range": [0.0, 1.0], "slice_by": None, "class_field": None, "starter": False}
    return Sample(honest.name, honest.table.model_copy(update=plain), sample_of(asked, _TRAINING_ROWS_OFFERED))


class Cohorts(Mapping[str, CohortScores]):
    """Scores by cohort name. A cohort is measured when it is first read, so a contract pays only for its own.

    A starter comes with its first round of rows, and a check asks for the rest as it needs them.
    """

    def __init__(self, lab: Lab, fault: Fault | None = None) -> None:
        self._lab, self._fault, recipe = lab, fault, lab.recipe
        # Before the candidate, whose training can take hours.
        if problems := [problem for name in recipe.row_cohorts for problem in cohort_problems(lab, name)]:
            raise BadRecipe(recipe.file.name, problems)
        for name in () if recipe.adapter else recipe.cohorts.keys() - recipe.row_cohorts.keys():
            find_benchmark(lab, name)
        self._adapter, self._who = candidate(lab, fault), "the control" if fault else "the candidate"
        self._scores: dict[str, CohortScores] = lab.memo.setdefault(("scores", repr(fault)), {})

    def measure(self, names: Sequence[str]) -> None:
        """Several cohorts at once, which loads each model only once."""
        lab, samples = self._lab, []
        for name in (name for name in names if name not in self._scores):
            benchmark = name in self and lab.recipe.cohorts[name].lm_eval
            if benchmark and isinstance(self._fault, TrainingRows):
                raise NotApplicable("training rows cannot take the place of a benchmark's documents")
            if benchmark:
                self._scores[name] = self._of_a_benchmark(name)
            elif isinstance(self._fault, TrainingRows):
                samples.append(_training_sample(lab, gate_sample(lab, name)))
            else:
                samples.append(gate_sample(lab, name))
        self._scores |= zip((sample.name for sample in samples), self._after(samples, 1), strict=True)

    def _of_a_benchmark(self, name: str) -> CohortScores:
        return self._marked(benchmark_scores(self._lab, name, self._adapter, self._who))

    def _marked(self, scores: CohortScores) -> CohortScores:
        recipe = self._lab.recipe
        return scores.model_copy(
            update={"single_purpose": recipe.gate.single_purpose and recipe.is_general(scores.name)}
        )

    def _after(self, samples: Sequence[Sample], number: int) -> list[CohortScores]:
        """The scores after this many rounds."""
        return [
            scores.continued_by(
                functools.partial(self._next_round, sample, number + 1) if scores.has_more_rounds else None
            )
            for sample, scores in zip(samples, self._paired(samples, number), strict=True)
        ]

    def _paired(self, samples: Sequence[Sample], number: int) -> list[CohortScores]:
        lab, fault, parts = self._lab, self._fault, [sample.through(number) for sample in samples]
        bases, tallies = base_completions(lab, parts), [base_tally(lab, sample) for sample in samples]
        # Alone, as a control reads it. A package measures all cohorts, whatever is planted.
        if fault and len(samples) == 1 and tallies[0] and not tallies[0].applies:
            raise NotApplicable(f"the base fails {samples[0].name}, so a fault has nothing to break")
        tuned = tuned_completions(lab, parts, self._adapter, self._who, fault=fault)
        return [
            self._marked(paired(lab, part, before, after).model_copy(update={"starter": tally}))
            for part, before, after, tally in zip(parts, bases, tuned, tallies, strict=True)
        ]

    def _next_round(self, sample: Sample, number: int, _: Sequence[str]) -> CohortScores:
        return self._after([sample], number)[0]

    def __getitem__(self, name: str) -> CohortScores:
        self.measure([name])
        return self._scores[name]

    def __contains__(self, name: object) -> bool:
        return name in self._lab.recipe.cohorts

    def __iter__(self) -> Iterator[str]:
        return iter(self._lab.recipe.cohorts)

    def __len__(self) -> int:
        return len(self._lab.recipe.cohorts)
