"""Measures whether the candidate keeps the base's habits, on rows pooled from the general cohorts."""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

from pytest_qlora.core.errors import BadInput, NotApplicable
from pytest_qlora.core.files import json_digest
from pytest_qlora.core.recipe import CohortTable
from pytest_qlora.core.rows import Row, evenly
from pytest_qlora.core.text import nearest
from pytest_qlora.engine.evidence import Completions, Generation
from pytest_qlora.lab.candidate import candidate, conflicts
from pytest_qlora.lab.faults import Fault
from pytest_qlora.lab.lab import Lab, cached_on_the_lab
from pytest_qlora.subjects.quality.descriptions import BY_LOGITS, HABIT, HABITS
from pytest_qlora.subjects.quality.evidence import Answer, CohortScores, Pair, Round
from pytest_qlora.subjects.quality.measure.answers import AnswerSource, answer_source
from pytest_qlora.subjects.quality.measure.samples import Sample, gate_sample, groups_of, trained_questions
from pytest_qlora.subjects.quality.measure.steering import task_answers
from pytest_qlora.subjects.quality.scorers.habits import Detector, GradedReply, Prompt, detectors
from pytest_qlora.subjects.quality.scorers.scoring import STOP_RATE, row_options, score

_MIN_RELEVANT_SHARE = 0.2
"""A cohort is used for a habit only if at least this share of its prompts is relevant to the habit."""
_GLANCE_ROWS, _CONTROL_ROWS = 16, 48
"""How many rows a control scores in a first quick try, and in its first full round.

A fault breaks the habit on every row, so few rows are enough. Each further round takes three times as many.
"""


@dataclass(frozen=True)
class _HabitRow:
    """A row on which the base has the habit."""

    sample: Sample
    index: int
    group: str | None
    prompt: Prompt
    base: GradedReply

    @property
    def row(self) -> Row:
        return self.sample.rows[self.index]


class Habits(Mapping[str, CohortScores]):
    """Scores by habit name. The base scores 1 on every row, and the adapter scores 1 where it keeps the habit."""

    def __init__(self, lab: Lab, fault: Fault | None = None, answers: AnswerSource | None = None) -> None:
        """`answers` replaces the candidate's answers, for example with those of an exported file.

        In that case a row counts only if the candidate itself keeps the habit on it.
        """
        if fault and lab.recipe.gate.single_purpose:
            raise NotApplicable("no habit is required of a single-purpose adapter")
        self._lab, self._fault = lab, fault
        self._samples = [
            gate_sample(lab, name)
            for name, table in lab.recipe.row_cohorts.items()
            if lab.recipe.is_general(name) and table.scorer not in BY_LOGITS
        ]
        candidate(lab)
        self._answers = answers or answer_source(lab)
        self._own_answers = AnswerSource(lab) if answers else None
        self._detectors = detectors(task_answers(lab))

    def __getitem__(self, name: str) -> CohortScores:
        if name not in HABITS:
            hint = nearest(name, HABITS) or f"; use {', '.join(HABITS)}"
            raise BadInput(f'there is no habit "{name}"{hint}')
        lab, is_relevant = self._lab, self._detectors[name].is_relevant
        pool = [
            s
            for s in self._samples
            if sum(map(is_relevant, _prompts(lab, s.name))) >= _MIN_RELEVANT_SHARE * len(s.rows)
        ]
        return self._scores_through_round(name, pool, 1, glance=self._fault is not None)

    def __contains__(self, name: object) -> bool:
        return name in HABITS

    def __iter__(self) -> Iterator[str]:
        return iter(HABITS)

    def __len__(self) -> int:
        return len(HABITS)

    def _scores_through_round(
        self, name: str, pool: Sequence[Sample], number: int, *, glance: bool = False
    ) -> CohortScores:
        """Return a habit's scores after `number` rounds. With `glance`, a control scores only a few rows."""
        lab, detector = self._lab, self._detectors[name]
        rounds = max((sample.round_count for sample in pool), default=1)
        rows = self._rows_with_habit(detector, [sample.through(number) for sample in pool])
        if self._own_answers:
            judged = zip(rows, self._candidate_answers(self._own_answers, rows), strict=True)
            rows = [row for row, answer in judged if self._pair(detector, row, answer).delta == 0]
        if not rows:  # The base lacks the habit (it never thinks, for example), so more rounds would only cost time.
            rounds = number
        glance = glance and len(rows) >= 2 * _GLANCE_ROWS
        if self._fault:
            rows = evenly(rows, _GLANCE_ROWS if glance else _CONTROL_ROWS * 3 ** (number - 1))
        answers = self._planted_answers(rows) if self._fault else self._candidate_answers(self._answers, rows)
        scores = CohortScores(
            name=f"habits.{name}",
            scorer=f"{HABIT}{name}",
            pairs=[self._pair(detector, row, answer) for row, answer in zip(rows, answers, strict=True)],
            max_new_tokens=max((sample.table.ceiling for sample in pool), default=0),
            mode=lab.mode,
            batch_size=max((lab.batch_size(sample.table) for sample in pool), default=0),
            leakage_checked=lab.recipe.data is not None,
            conflicts=conflicts(lab),
            round=Round(number=number, of=rounds + glance),
            single_purpose=lab.recipe.gate.single_purpose,
        )
        if glance:
            return scores.as_a_glance(lambda: self._scores_through_round(name, pool, number))
        return scores.continued_by(
            (lambda _: self._scores_through_round(name, pool, number + 1)) if number < rounds else None
        )

    def _graded(self, table: CohortTable, row: Row, generation: Generation) -> GradedReply:
        done = Completions(generations={0: generation}, batches=[], stop_tokens=[])
        right = score(self._lab, table, [row], done)[0].score == table.score_range[1] and table.scorer != STOP_RATE
        return GradedReply(generation, right)

    def _rows_with_habit(self, detector: Detector, samples: Sequence[Sample]) -> list[_HabitRow]:
        """Return the rows on which the base has the habit.

        A prompt that two cohorts share counts once. A prompt that is in the training data does not count.
        """
        found: dict[str, _HabitRow] = {}
        trained = trained_questions(self._lab)
        for sample, done in zip(samples, self._answers.of_the_base(samples), strict=True):
            rows = zip(sample.rows, groups_of(sample), _prompts(self._lab, sample.name), strict=False)
            for index, (row, group, prompt) in enumerate(rows):
                if detector.is_relevant(prompt) and done.generations[index].finite and row not in trained:
                    base = self._graded(sample.table, row, done.generations[index])
                    if detector.base_has_habit(prompt, base):
                        asked = json_digest([row.question or row.context, row.chat_template_kwargs])
                        found.setdefault(asked, _HabitRow(sample, index, group, prompt, base))
        return list(found.values())

    def _candidate_answers(self, answers: AnswerSource, rows: Sequence[_HabitRow]) -> list[Generation]:
        """Return the candidate's answers to these rows. They are the same answers that the cohorts are scored on."""
        samples = list({row.sample.name: row.sample for row in rows}.values())
        tuned = answers.of_the_candidate(samples)
        done = dict(zip((sample.name for sample in samples), tuned, strict=True))
        return [done[row.sample.name].generations[row.index] for row in rows]

    def _planted_answers(self, rows: Sequence[_HabitRow]) -> list[Generation]:
        """Generate answers to only these rows with the fault planted, batching the rows of all cohorts together."""
        lab, found = self._lab, dict[int, Generation]()
        for tokens in sorted({row.prompt.answer_tokens for row in rows}):
            places = [at for at, row in enumerate(rows) if row.prompt.answer_tokens == tokens]
            batch_size = min(lab.batch_size(rows[at].sample.table) for at in places)
            table = CohortTable(data="", max_new_tokens=tokens, batch_size=batch_size)
            sample = Sample("the habit's rows", table, [rows[at].row for at in places])
            (done,) = self._answers.of_the_candidate([sample], self._fault)
            found |= {at: done.generations[index] for index, at in enumerate(places)}
        return [found[at] for at in range(len(rows))]

    def _pair(self, detector: Detector, habit_row: _HabitRow, answer: Generation) -> Pair:
        sample, row, base = habit_row.sample, habit_row.row, habit_row.base
        kept = answer.finite and detector.kept(habit_row.prompt, base, self._graded(sample.table, row, answer))

        def side(value: float, generation: Generation) -> Answer:
            """Store the text only where the habit is lost. Otherwise each habit would repeat it in the receipt."""
            if kept:
                return Answer(score=value, truncated=generation.truncated)
            text = generation.text + "".join(f" [with {marker}]" for marker in generation.markers)
            return Answer(**generation.parts() | {"text": text}, score=value, tokens=len(generation.tokens))

        return Pair(
            cohort=sample.name,
            line=row.line,
            prompt="" if kept else row.prompt,
            base=side(1, base.generation),
            adapter=side(float(kept) if answer.finite else math.nan, answer),
            group=habit_row.group and f"{sample.name} {habit_row.group}",
        )


@cached_on_the_lab
def _prompts(lab: Lab, cohort_name: str) -> list[Prompt]:
    """Return the prompt of every row of a cohort, in the order in which its rounds take the rows."""
    table = lab.recipe.cohorts[cohort_name]
    return [
        Prompt(
            row.prompt,
            table.answer_room,
            to_decline=options.get("refuse_when", table.scorer == "admits_ignorance"),
            stated_language=options.get("language"),
            ceiling=table.ceiling,
        )
        for row in gate_sample(lab, cohort_name).rows
        for options in [row_options(lab, table, row)]
    ]
