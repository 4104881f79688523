"""Selects the rows of a cohort to score, finds their groups, and splits a starter's rows into rounds."""

import bisect
import itertools
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Self

from pytest_qlora.core.errors import BadInput, BadRecipe
from pytest_qlora.core.files import json_digest
from pytest_qlora.core.recipe import CohortTable
from pytest_qlora.core.rows import Row, cell_key
from pytest_qlora.core.text import nearest
from pytest_qlora.data.questions import Asked, clusters, links_between
from pytest_qlora.lab.lab import Lab, cached_on_the_lab
from pytest_qlora.stats.rounds import round_ends
from pytest_qlora.subjects.quality.evidence import Round
from pytest_qlora.subjects.quality.scorers.scoring import cohort_problems


@dataclass(frozen=True)
class Sample:
    """Some rows, together with the cohort table that says how to answer and score them."""

    name: str
    table: CohortTable
    rows: Sequence[Row]
    ends: Sequence[int] = ()
    """The total number of rows after each round of the whole cohort. Empty if the cohort has no rounds."""

    @property
    def round_count(self) -> int:
        return len(self.ends) or 1

    @property
    def round(self) -> Round | None:
        """The last round that these rows include, or None if the cohort has no rounds."""
        return Round(number=self.ends.index(len(self.rows)) + 1, of=len(self.ends)) if self.ends else None

    def through(self, number: int) -> Self:
        """Return a sample with the rows of the first `number` rounds."""
        return replace(self, rows=self.rows[: self.ends[:number][-1]]) if self.ends else self

    def parts(self) -> list[Self]:
        """Split into one sample for each round. Each is cached separately, so a further round repeats no work."""
        ends = [0, *(end for end in self.ends if end < len(self.rows)), len(self.rows)]
        return [replace(self, rows=self.rows[start:end], ends=()) for start, end in itertools.pairwise(ends)]


def gate_sample(lab: Lab, name: str) -> Sample:
    """Return the rows of the named cohort that the gate scores. Raise BadInput if they cannot be scored."""
    cohorts = lab.recipe.cohorts
    if name not in cohorts:
        raise BadInput(f'{lab.recipe.file.name} has no cohort "{name}"{nearest(name, cohorts)}')
    if cohorts[name].lm_eval:
        raise BadInput(f'the cohort "{name}" is a benchmark of lm-evaluation-harness, and this needs a file of rows')
    if problems := cohort_problems(lab, name):
        raise BadRecipe(lab.recipe.file.name, problems)
    sample = Sample(name, cohorts[name], lab.rows(cohorts[name].data, cohorts[name]))
    return _in_rounds(sample) if sample.table.starter else sample


@cached_on_the_lab
def trained_questions(lab: Lab) -> Asked:
    """Return the questions of the training rows. `row in trained_questions(lab)` tells whether a row leaked."""
    return Asked(lab.training_rows if lab.recipe.data else [])


def groups_of(sample: Sample) -> list[str | None]:
    """Return the name of each row's group, or None for a row that is independent of all others.

    Rows are grouped by the `group_by` column. Rows with the same question are grouped whatever that column says,
    because repeating a question adds no evidence.
    """
    named = [cell_key(row.column(sample.table.group_by or "group")) for row in sample.rows]
    questions = [row.question or json_digest(row.context) for row in sample.rows]
    groups: list[str | None] = [None] * len(named)
    for members in clusters(len(named), [*links_between(named), *links_between(questions)]):
        name = next((f"group {named[at]}" for at in members if named[at]), f"row {members[0] + 1}")
        for at in members if len(members) > 1 else ():
            groups[at] = name
    return groups


def _in_rounds(sample: Sample) -> Sample:
    """Split a starter's rows into rounds, keeping each group within one round.

    The rows are ordered by a hash, because the files are sorted by topic and each round should mix the topics.
    """
    found: dict[object, list[Row]] = {}
    for index, (row, group) in enumerate(zip(sample.rows, groups_of(sample), strict=True)):
        found.setdefault(group or index, []).append(row)
    groups = sorted(found.values(), key=lambda rows: json_digest(rows[0].context))
    edges = list(itertools.accumulate(map(len, groups)))
    ends = sorted({edges[bisect.bisect_left(edges, end)] for end in round_ends(len(sample.rows))})
    return replace(sample, rows=[row for rows in groups for row in rows], ends=ends)
