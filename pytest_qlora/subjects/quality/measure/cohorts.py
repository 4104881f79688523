"""Scores the base and the candidate on the same rows of each of the recipe's cohorts."""

import functools
import math
from collections.abc import Iterator, Mapping, Sequence
from statistics import fmean

from pytest_qlora.core.errors import BadRecipe, NotApplicable
from pytest_qlora.core.recipe import CohortTable
from pytest_qlora.core.rows import evenly, sample_of
from pytest_qlora.engine.evidence import Completions
from pytest_qlora.lab.candidate import candidate, conflicts
from pytest_qlora.lab.evidence import Mode
from pytest_qlora.lab.faults import Fault
from pytest_qlora.lab.lab import Lab, cached_on_the_lab
from pytest_qlora.stats.intervals import bounded_mean_interval
from pytest_qlora.subjects.quality.descriptions import BY_LOGITS
from pytest_qlora.subjects.quality.evidence import (
    STARTER_APPLIES_FROM,
    Answer,
    BaseTally,
    CohortScores,
    Decoding,
    Pair,
    Round,
)
from pytest_qlora.subjects.quality.faults import TrainingRows
from pytest_qlora.subjects.quality.measure.answers import AnswerSource, answer_source
from pytest_qlora.subjects.quality.measure.lm_eval import benchmark_scores, find_benchmark
from pytest_qlora.subjects.quality.measure.samples import Sample, gate_sample, groups_of, trained_questions
from pytest_qlora.subjects.quality.measure.steering import spoils_every_answer
from pytest_qlora.subjects.quality.scorers.options import cell
from pytest_qlora.subjects.quality.scorers.scoring import cohort_classes, cohort_problems, score, with_class_and_fields

_TRAINING_ROWS_SCORED = 24
"""How many training rows the `TrainingRows` fault scores."""
_GLANCE_ROWS, _GLANCE_MIN_BASE_SCORE = 24, 0.7
"""A control is first tried on this many rows, if the base's mean score is at least this share of the range.

With a weaker base, so few rows could not show that the fault causes a loss.
"""


class Cohorts(Mapping[str, CohortScores]):
    """Scores by cohort name. A cohort is measured when it is first read, so a contract pays only for what it reads.

    A starter has only its first round of rows at first. A check asks for further rounds as it needs them.
    """

    def __init__(self, lab: Lab, fault: Fault | None = None, answers: AnswerSource | None = None) -> None:
        """If `answers` is given, it replaces the source of answers that the recipe asks for."""
        self._lab, self._fault, recipe = lab, fault, lab.recipe
        # The cohorts are validated first, because training the candidate can take hours.
        if problems := [problem for name in recipe.row_cohorts for problem in cohort_problems(lab, name)]:
            raise BadRecipe(recipe.file.name, problems)
        for name in () if recipe.adapter else recipe.cohorts.keys() - recipe.row_cohorts.keys():
            find_benchmark(lab, name)
        self._adapter, self._who = candidate(lab, fault), "the control" if fault else "the candidate"
        self._scores = {} if answers else _shared_scores(lab, repr(fault))
        self._answers = answers or answer_source(lab)

    def measure(self, names: Sequence[str]) -> None:
        """Measure several cohorts together, so that each model is loaded only once."""
        lab, samples = self._lab, []
        for name in (name for name in names if name not in self._scores):
            benchmark = name in self and lab.recipe.cohorts[name].lm_eval
            if benchmark and isinstance(self._fault, TrainingRows):
                raise NotApplicable("training rows cannot take the place of a benchmark's documents")
            if benchmark:
                self._scores[name] = self._score_benchmark(name)
            elif isinstance(self._fault, TrainingRows):
                samples.append(_training_sample(lab, gate_sample(lab, name)))
            else:
                samples.append(gate_sample(lab, name))
        if len(samples) == 1 and (glance := self._glance(samples[0])):
            self._scores[samples[0].name] = glance
        else:
            self._scores |= zip(
                (sample.name for sample in samples), self._scores_through_round(samples, 1), strict=True
            )

    def _glance(self, sample: Sample) -> CohortScores | None:
        """Score only a few rows, which is enough to catch a fault that spoils every answer.

        Return None if a few rows will not do, for example because a check may need every class or slice.
        """
        lab, table, first = self._lab, sample.table, sample.through(1)
        if not spoils_every_answer(self._fault) or len(first.rows) < 2 * _GLANCE_ROWS:
            return None
        if table.scorer in BY_LOGITS or table.slice_by or cohort_classes(lab, table):
            return None
        (whole,), tally = self._answers.of_the_base([first]), base_tally(self._answers, sample)
        share = fmean(_shares(table, score(lab, table, first.rows, whole)))
        if not share >= _GLANCE_MIN_BASE_SCORE or (tally and not tally.applies):
            return None
        places = evenly(range(len(first.rows)), _GLANCE_ROWS)
        few = Sample(sample.name, table, [first.rows[at] for at in places])
        base = whole.model_copy(update={"generations": dict(enumerate(whole.generations[at] for at in places))})
        scores = paired(lab, few, base, self._answers.of_the_candidate([few], self._fault)[0])
        scores = scores.model_copy(update={"starter": tally, "round": Round(number=1, of=sample.round_count + 1)})
        return self._mark_single_purpose(scores).as_a_glance(lambda: self._scores_through_round([sample], 1)[0])

    def _score_benchmark(self, name: str) -> CohortScores:
        return self._mark_single_purpose(benchmark_scores(self._lab, name, self._adapter, self._who))

    def _mark_single_purpose(self, scores: CohortScores) -> CohortScores:
        """Mark the scores as not required, if they measure general behaviour of a single-purpose adapter."""
        recipe = self._lab.recipe
        return scores.model_copy(
            update={"single_purpose": recipe.gate.single_purpose and recipe.is_general(scores.name)}
        )

    def _scores_through_round(self, samples: Sequence[Sample], number: int) -> list[CohortScores]:
        """Return each sample's scores after `number` rounds, with a way for a check to ask for the next round."""
        return [
            scores.continued_by(
                functools.partial(self._next_round, sample, number + 1) if scores.has_more_rounds else None
            )
            for sample, scores in zip(samples, self._score_pairs(samples, number), strict=True)
        ]

    def _score_pairs(self, samples: Sequence[Sample], number: int) -> list[CohortScores]:
        lab, fault, parts = self._lab, self._fault, [sample.through(number) for sample in samples]
        bases, tallies = self._answers.of_the_base(parts), [base_tally(self._answers, sample) for sample in samples]
        # A control reads one cohort. A package measures all of them together, and must not stop here under any fault.
        if fault and len(samples) == 1 and tallies[0] and not tallies[0].applies:
            raise NotApplicable(f"the base fails {samples[0].name}, so a fault has nothing to break")
        tuned = self._answers.of_the_candidate(parts, fault)
        return [
            self._mark_single_purpose(paired(lab, part, before, after).model_copy(update={"starter": tally}))
            for part, before, after, tally in zip(parts, bases, tuned, tallies, strict=True)
        ]

    def _next_round(self, sample: Sample, number: int, _: Sequence[str]) -> CohortScores:
        return self._scores_through_round([sample], number)[0]

    def __getitem__(self, name: str) -> CohortScores:
        self.measure([name])
        return self._scores[name]

    def __contains__(self, name: object) -> bool:
        return name in self._lab.recipe.cohorts

    def __iter__(self) -> Iterator[str]:
        return iter(self._lab.recipe.cohorts)

    def __len__(self) -> int:
        return len(self._lab.recipe.cohorts)


@cached_on_the_lab
def _shared_scores(lab: Lab, fault_repr: str) -> dict[str, CohortScores]:
    """Return the scores measured so far, by cohort name. Every `Cohorts` with the same fault fills this one dict."""
    return {}


def paired(lab: Lab, sample: Sample, base: Completions, tuned: Completions) -> CohortScores:
    """Score two models' completions of a sample, and pair the scores row by row."""
    table, seen = sample.table, trained_questions(lab)
    sides = (score(lab, table, sample.rows, side) for side in (base, tuned))
    answers = zip(sample.rows, groups_of(sample), *sides, strict=True)
    classes = cohort_classes(lab, table)
    held_out_classes: set[str | None] = set()
    if classes:
        held_out_classes = {classes.of(row.reference or "") for row in lab.rows(table.data, table) if row not in seen}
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
                base=with_class_and_fields(before, row, table.scorer, classes),
                adapter=with_class_and_fields(after, row, table.scorer, classes),
                seen_in_training=row in seen,
                slice=(cell(row, table.slice_by) or "(none)") if table.slice_by else None,
                group=group,
                past_context=base.generations[at].past_context if at in base.generations else False,
            )
            for at, (row, group, before, after) in enumerate(answers)
        ],
        max_new_tokens=table.answer_room if table.scorer in BY_LOGITS else table.ceiling,
        mode=_cohort_mode(lab, table),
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
        classes_without_reference=[name for name in classes.trained if name not in held_out_classes] if classes else [],
    )


def applicable_samples(lab: Lab) -> list[Sample]:
    """Return the sample of every cohort that has a file of rows, except the starters that the base fails."""
    samples, local = [gate_sample(lab, name) for name in lab.recipe.row_cohorts], AnswerSource(lab)
    local.of_the_base([sample.through(1) for sample in samples])  # One call loads the base only once.
    return [sample for sample in samples if (tally := base_tally(local, sample)) is None or tally.applies]


def base_tally(answers: AnswerSource, sample: Sample) -> BaseTally | None:
    """Score the base on a starter, adding rounds until it is clear whether the starter applies.

    Return None for a cohort that is not a starter.
    """
    if not sample.table.starter:
        return None
    for number in range(1, sample.round_count + 1):
        part = sample.through(number)
        scored = score(answers.lab, part.table, part.rows, answers.of_the_base([part])[0])
        shares = _shares(part.table, scored)
        if math.isnan(sum(shares)):
            break
        low, high = bounded_mean_interval(shares, 0, 1)
        if not low < STARTER_APPLIES_FROM <= high:
            break
    cut = sum(answer.unfinished and answer.score < sample.table.score_range[1] for answer in scored)
    return BaseTally(passed=sum(shares), rows=len(shares), unfinished=cut)


def _cohort_mode(lab: Lab, table: CohortTable) -> Mode | None:
    """Return the chat template's settings for a cohort: the recipe's, overridden by the cohort's own."""
    if not table.chat_template_kwargs:
        return lab.mode
    shared = lab.mode.chat_template_kwargs if lab.mode else {}
    return Mode(chat_template_kwargs=shared | table.chat_template_kwargs, given_by="recipe")


def _shares(table: CohortTable, scored: Sequence[Answer]) -> list[float]:
    """Rescale each score from the cohort's score range to between 0 and 1."""
    lowest, highest = table.score_range
    return [(answer.score - lowest) / (highest - lowest) for answer in scored]


def _training_sample(lab: Lab, held_out: Sample) -> Sample:
    """Return training rows under the name of `held_out`, for the `TrainingRows` fault."""
    if lab.recipe.data is None:
        raise NotApplicable("the recipe has no [data], so there are no training rows to score")
    asked = [row for row in lab.training_rows if row.answered and row.question]
    if not asked:
        raise NotApplicable("no training row has a question and an answer")
    # The cohort's own scorer and slices may need columns that the training rows lack.
    plain = {"scorer": "exact", "score_range": [0.0, 1.0], "slice_by": None, "class_field": None, "starter": False}
    return Sample(held_out.name, held_out.table.model_copy(update=plain), sample_of(asked, _TRAINING_ROWS_SCORED))
