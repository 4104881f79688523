"""Choose the prompts for a judge or a reviewer, and pair the base's answer to each with the adapter's."""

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

_OWN_FILE_ANSWER_TOKENS = 256


def prompt_samples(lab: Lab, table: ComparisonTable, name: str) -> list[Sample]:
    """Return the prompts of a `[judge]` or `[review]` table.

    They come from the table's own `data` file, or else its `cohorts`, or else the task or the first cohort.
    """
    cohorts = lab.recipe.row_cohorts
    if table.data:
        reading = {key: getattr(table, key) for key in table.model_fields_set & set(RowSource.model_fields)}
        own = CohortTable(data=table.data, scorer=STOP_RATE, answer_tokens=_OWN_FILE_ANSWER_TOKENS, **reading)
        return [Sample(table.data, own, lab.rows(table.data, own))]
    if not cohorts:
        raise BadInput(f"[{name}] has no prompts; give it data, or add a cohort")
    names = table.cohorts or ["task" if "task" in cohorts else next(iter(cohorts))]
    return [gate_sample(lab, cohort) for cohort in dict.fromkeys(names)]


def evaluation_problems(lab: Lab) -> list[str]:
    """List the problems with the cohorts' scorers and the prompts of `[judge]` and `[review]`. No model is loaded."""
    problems = [problem for name in lab.recipe.row_cohorts for problem in cohort_problems(lab, name)]
    for name, table in (("judge", lab.recipe.judge), ("review", lab.recipe.review)):
        try:
            if table is not None:
                prompt_samples(lab, table, name)
        except BadRecipe:  # This is a cohort's problem, and is already in the list.
            continue
        except BadInput as error:
            problems.append(f"{name}: {error}")
    return problems


def make_matchups(
    lab: Lab, table: ComparisonTable, samples: Sequence[Sample], adapter: Adapter | None
) -> list[tuple[Matchup, float | None]]:
    """Generate both answers to the held-out rows. Return each matchup with the adapter's automatic score.

    Only one row of each group is used, so that the matchups are independent. The score is scaled to the range 0 to 1,
    and is None for the table's own file or a cohort that is scored on logits. With no adapter, the base answers twice.
    """
    unscored = [bool(table.data) or sample.table.scorer in BY_LOGITS for sample in samples]
    asked = []
    for sample, is_unscored in zip(samples, unscored, strict=True):
        changes: dict[str, Any] = (
            {"max_new_tokens": table.max_new_tokens, "answer_tokens": None} if table.max_new_tokens else {}
        )
        sample = replace(
            sample, table=sample.table.model_copy(update=changes | ({"scorer": STOP_RATE} if is_unscored else {}))
        )
        if is_unscored:  # No other contract needs these answers, so generate only as many as will be compared.
            sample = replace(
                sample, rows=[sample.rows[at] for at in sorted(_independent_rows(lab, sample)[: table.rows])]
            )
        asked.append(sample)
    wanted = [(sample, is_unscored) for sample, is_unscored in zip(asked, unscored, strict=True) if sample.rows]
    asked = [sample for sample, _ in wanted]
    bases, tuned = base_completions(lab, asked), tuned_completions(lab, asked, adapter, "the candidate")

    found: dict[str, tuple[Matchup, float | None]] = {}
    for (sample, is_unscored), before, after in zip(wanted, bases, tuned, strict=True):
        (low, high), answers = sample.table.score_range, score(lab, sample.table, sample.rows, after)
        for at in sorted(_independent_rows(lab, sample)):
            row = sample.rows[at]
            matchup = Matchup(
                source=sample.name,
                line=row.line,
                prompt=_conversation(row),
                reference=row.reference,
                base_text=before.generations[at].spoken.strip(),
                adapter_text=after.generations[at].spoken.strip(),
            )
            found.setdefault(
                matchup.prompt, (matchup, None if is_unscored else (answers[at].score - low) / (high - low))
            )
    return list(found.values())


def _independent_rows(lab: Lab, sample: Sample) -> list[int]:
    """Return the index of one row from each group, leaving out training questions. The order is random but seeded."""
    seen, groups = trained_questions(lab), groups_of(sample)
    order = [at for at, row in enumerate(sample.rows) if row not in seen]
    random.Random(0).shuffle(order)
    firsts: dict[object, int] = {}
    for at in order:
        firsts.setdefault(groups[at] or at, at)
    return list(firsts.values())


def _conversation(row: Row) -> str:
    """Return the turns before the answer as text. Each is labelled with its role if there are several."""
    if len(row.context) == 1:
        return row.prompt
    return "\n\n".join(f"{turn['role'].capitalize()}: {spoken(turn)}" for turn in row.context)
