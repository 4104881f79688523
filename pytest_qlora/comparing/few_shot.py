"""The few-shot baseline: the base with instructions and examples in its prompt, to show what needs no fine-tune."""

import itertools
import random
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Literal

from pytest_qlora.core.errors import BadInput
from pytest_qlora.core.rows import Row
from pytest_qlora.core.text import count
from pytest_qlora.data.questions import Asked, apart_from
from pytest_qlora.lab.lab import Lab
from pytest_qlora.subjects.quality.measure.samples import Sample, groups_of
from pytest_qlora.subjects.quality.scorers.classes import JSON_MATCH, NAME_A_CLASS, NUMBER, Classes, is_structured
from pytest_qlora.subjects.quality.scorers.scoring import KL, LIKELIHOOD, cohort_classes

EXAMPLES = 8
_MOST_CLASSES_LISTED = 200
"""The most classes that the instructions list. A longer list would crowd out the rest of the prompt."""
_MOST_ROWS_COMPARED = 400
"""The most training rows whose similarity to the task is measured."""


@dataclass(frozen=True)
class FewShot:
    instructions: str
    examples: list[Row]
    source: Literal["training", "task"]
    left_out: frozenset[int]
    """The indexes of the sample's rows that are not scored, because they are examples or share a group with one."""

    def applied_to(self, sample: Sample) -> Sample:
        return replace(sample, rows=[self._with_prompt(row) for row in sample.rows])

    def _with_prompt(self, row: Row) -> Row:
        """Insert the examples as earlier turns of the row.

        The instructions go at the start of the first example or question, since some templates have no system turn.
        """
        system = list(itertools.takewhile(lambda turn: turn["role"] == "system", row.messages))
        shown = [turn for example in self.examples for turn in example.messages if turn["role"] != "system"]
        first, *rest = shown + row.messages[len(system) :]
        first = first | {"content": f"{self.instructions}\n\n{first['content']}".lstrip()}
        return row.model_copy(update={"messages": [*system, first, *rest]})


def few_shot_for(lab: Lab, sample: Sample, examples: int, instructions: str | None) -> FewShot:
    """Choose the examples and instructions. Examples come from the training rows if there are any, else the sample."""
    if examples < 0:
        raise BadInput(f"the number of examples cannot be negative, but is {examples}")
    if sample.table.scorer in (LIKELIHOOD, KL) or not all(row.answered for row in sample.rows):
        raise BadInput(f"a few-shot baseline needs an answer in each row of {sample.name}, and a scorer that reads it")
    classes = cohort_classes(lab, sample.table)
    pool = _rows_like_the_task(lab.training_rows, sample, classes) if lab.recipe.data else list(sample.rows)
    pool = list({row.question: row for row in pool}.values())
    if len(pool) < examples + (not lab.recipe.data):
        rows = "training rows that resemble the task" if lab.recipe.data else "task rows, and one must be left to score"
        raise BadInput(f"{count(examples, 'example')} cannot be chosen from {len(pool):,} {rows}")
    chosen = _shuffled_across_classes(pool, classes)[:examples]
    questions = Asked(chosen)
    used, groups = {at for at, row in enumerate(sample.rows) if row in questions}, groups_of(sample)
    shared = {groups[at] for at in used} - {None}
    return FewShot(
        _instructions(sample, classes, examples) if instructions is None else instructions,
        chosen,
        "training" if lab.recipe.data else "task",
        frozenset(used | {at for at, group in enumerate(groups) if group in shared}),
    )


def _rows_like_the_task(training: Sequence[Row], sample: Sample, classes: Classes | None) -> list[Row]:
    """Return the training rows that resemble the sample's rows without repeating them.

    Training data often includes replayed general answers, and examples of those would make a weak baseline.
    """
    from rapidfuzz import fuzz, process

    rows = [row for row in apart_from(training, sample.rows) if row.answered]
    if classes:
        task_classes = {classes.of(row.reference or "") for row in sample.rows}
        return [row for row in rows if classes.of(row.reference or "") in task_classes]
    if sample.table.scorer == JSON_MATCH:
        return [row for row in rows if is_structured(row.reference or "")]
    rows = random.Random(0).sample(rows, min(len(rows), _MOST_ROWS_COMPARED))
    texts = [[f"{row.prompt[:200]} {(row.reference or '')[:200]}" for row in part] for part in (rows, sample.rows[:50])]
    similarity = process.cdist(*texts, scorer=fuzz.ratio).mean(axis=1)
    return [
        rows[at] for at in (-similarity).argsort(kind="stable")[: max(len(rows) // 4, min(len(rows), 4 * EXAMPLES))]
    ]


def _shuffled_across_classes(pool: Sequence[Row], classes: Classes | None) -> list[Row]:
    """Shuffle the rows with a fixed seed, and put one row of every class before a second row of any class."""
    by_class: dict[str | None, list[Row]] = {}
    for row in random.Random(0).sample(list(pool), len(pool)):
        by_class.setdefault(classes.of(row.reference or "") if classes else None, []).append(row)
    return [row for rank in itertools.zip_longest(*by_class.values()) for row in rank if row]


def _instructions(sample: Sample, classes: Classes | None, examples: int) -> str:
    scorer = sample.table.scorer
    sentences = ["Answer each message in the same way as the examples." if examples else "Answer the message."]
    sentences += {JSON_MATCH: ["Reply with JSON and nothing else."], NUMBER: ["End with the number."]}.get(scorer, [])
    if classes and scorer in NAME_A_CLASS:
        names = sorted({name for row in sample.rows if (name := classes.of(row.reference or ""))})
        subject = f'The field "{classes.field}" is' if classes.field else "Reply with nothing but"
        sentences += [f"{subject} one of: {', '.join(names)}."] * (len(names) <= _MOST_CLASSES_LISTED)
    return " ".join(sentences)
