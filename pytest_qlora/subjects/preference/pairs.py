"""The prompts that a judge or a person compares base and adapter on, and both answers to each."""

import random
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from pytest_qlora.core.errors import BadInput, BadRecipe
from pytest_qlora.core.recipe import CohortTable
from pytest_qlora.core.recipe.evaluation import ComparisonTable
from pytest_qlora.core.recipe.sources import RowSource
from pytest_qlora.core.rows import Row, spoken
from pytest_qlora.data.adapter_files import Adapter
from pytest_qlora.lab.lab import Lab
from pytest_qlora.subjects.preference.evidence import Matchup
from pytest_qlora.subjects.quality.descriptions import BY_LOGITS
from pytest_qlora.subjects.quality.measure.answers import base_completions, tuned_completions
from pytest_qlora.subjects.quality.measure.samples import Sample, gate_sample, groups_of, trained_questions
from pytest_qlora.subjects.quality.scorers.scoring import STOP_RATE, cohort_problems, score

_OWN_FILE_TOKENS = 256


def samples_of(lab: Lab, table: ComparisonTable, name: str) -> list[Sample]:
    """The table's own file, or its cohorts, or else the task."""
    cohorts = lab.recipe.row_cohorts
    if table.data:
        reading = {key: getattr(table, key) for key in table.model_fields_set & set(RowSource.model_fields)}
        own = CohortTable(data=table.data, scorer=STOP_RATE, answer_tokens=_OWN_FILE_TOKENS, **reading)
        return [Sample(table.data, own, lab.rows(table.data, own))]
    if not cohorts:
        raise BadInput(f"[{name}] has no prompts; give it data, or add a cohort")
    names = table.cohorts or ["task" if "task" in cohorts else next(iter(cohorts))]
    return [gate_sample(lab, cohort) for cohort in dict.fromkeys(names)]


def evaluation_problems(lab: Lab) -> list[str]:
    """What is wrong with the cohorts' scorers, and with the prompts of `[judge]` and `[review]`. It needs no model."""
    problems = [problem for name in lab.recipe.row_cohorts for problem in cohort_problems(lab, name)]
    for name, table in (("judge", lab.recipe.judge), ("review", lab.recipe.review)):
        try:
            if table is not None:
                samples_of(lab, table, name)
        except BadRecipe:  # A cohort's, which is listed already.
            continue
        except BadInput as error:
            problems.append(f"{name}: {error}")
    return problems


def matchups(
    lab: Lab, table: ComparisonTable, samples: Sequence[Sample], adapter: Adapter | None
) -> list[tuple[Matchup, float | None]]:
    """Held-out rows, one of each group so that they are independent, with the adapter's automatic score in 0 to 1.

    With no adapter, the base answers twice.
    """
    unscored = [bool(table.data) or sample.table.scorer in BY_LOGITS for sample in samples]
    asked = []
    for sample, bare in zip(samples, unscored, strict=True):
        changes: dict[str, Any] = (
            {"max_new_tokens": table.max_new_tokens, "answer_tokens": None} if table.max_new_tokens else {}
        )
        sample = replace(
            sample, table=sample.table.model_copy(update=changes | ({"scorer": STOP_RATE} if bare else {}))
        )
        if bare:  # No gate needs these answers, so only those that will be read are generated.
            sample = replace(sample, rows=[sample.rows[at] for at in sorted(_independent(lab, sample)[: table.rows])])
        asked.append(sample)
    wanted = [(sample, bare) for sample, bare in zip(asked, unscored, strict=True) if sample.rows]
    asked = [sample for sample, _ in wanted]
    bases, tuned = base_completions(lab, asked), tuned_completions(lab, asked, adapter, "the candidate")

    found: dict[str, tuple[Matchup, float | None]] = {}
    for (sample, bare), before, after in zip(wanted, bases, tuned, strict=True):
        (low, high), answers = sample.table.score_range, score(lab, sample.table, sample.rows, after)
        for at in sorted(_independent(lab, sample)):
            row = sample.rows[at]
            matchup = Matchup(
                source=sample.name,
                line=row.line,
                prompt=_conversation(row),
                reference=row.reference,
                base_text=before.generations[at].spoken.strip(),
                adapter_text=after.generations[at].spoken.strip(),
            )
            found.setdefault(matchup.prompt, (matchup, None if bare else (answers[at].score - low) / (high - low)))
    return list(found.values())


def _independent(lab: Lab, sample: Sample) -> list[int]:
    """In a random order that is the same every time."""
    seen, groups = trained_questions(lab), groups_of(sample)
    order = [at for at, row in enumerate(sample.rows) if row not in seen]
    random.Random(0).shuffle(order)
    firsts: dict[object, int] = {}
    for at in order:
        firsts.setdefault(groups[at] or at, at)
    return list(firsts.values())


def _conversation(row: Row) -> str:
    if len(row.context) == 1:
        return row.prompt
    return "\n\n".join(f"{turn['role'].capitalize()}: {spoken(turn)}" for turn in row.context)
