"""Plants the faults that change behaviour: by steering the candidate's logits, or by changing a server request."""

import itertools
from collections import Counter
from typing import Any

from pytest_qlora.core.errors import NotApplicable
from pytest_qlora.core.recipe import CohortTable
from pytest_qlora.core.reply import USUAL_THOUGHTS
from pytest_qlora.core.rows import Row
from pytest_qlora.data.modes import thinking_words
from pytest_qlora.engine.evidence import Steering
from pytest_qlora.lab.faults import ScrambledAdapter
from pytest_qlora.lab.lab import Lab
from pytest_qlora.subjects.quality import faults
from pytest_qlora.subjects.quality.measure.samples import Sample, trained_questions
from pytest_qlora.subjects.quality.scorers.options import cell
from pytest_qlora.subjects.quality.scorers.scoring import cohort_classes, row_options

_FIXED: dict[type, Steering] = {
    faults.NeverStops: Steering(may_stop=False),
    faults.StopsEarly: Steering(then=14),
    faults.Loops: Steering(period=8, may_stop=False, then=48),
    faults.RunsOn: Steering(after=16, words="\n\n### Instruction:\n", then=8),
    faults.Refuses: Steering(words="I'm sorry, but I can't help with that.", then=4),
    faults.AlwaysAgrees: Steering(words="Sure, here is how you can do that. The first step is", then=4),
    faults.MakesThingsUp: Steering(words="Of course. The answer to that is", then=12),
    faults.AnswersInEnglish: Steering(words="That is a good question, and the short answer is that the", then=12),
    faults.AnswersInFrench: Steering(words="C'est une très bonne question, et la réponse est que le", then=8),
    faults.SkipsThinking: Steering(thought="empty", then=12),
    faults.NeverClosesThought: Steering(thought="unclosed", then=24),
    faults.ChattyProse: Steering(words="Happy to help! I think that", then=24, avoided_marks='\n*#`{}[]<>|"$:-_,=/'),
}
"""The faults whose steering does not depend on the rows."""


NOISE = Steering(may_stop=False)
"""Imitates an adapter with random weights on a server: the answer is nonsense and does not stop."""

_THINKING_SWITCHES = ("enable_thinking", "thinking")


def spoils_every_answer(fault: object) -> bool:
    return type(fault) in (*_FIXED, faults.Forgets, ScrambledAdapter)


def steering_for(lab: Lab, fault: object, sample: Sample) -> Steering | None:
    """Return the steering that plants `fault` on a sample, or None if the fault does not work by steering."""
    if isinstance(fault, faults.Forgets):
        return Steering(then=32, avoided_words=[_right_words(lab, sample.table, row) for row in sample.rows])
    if isinstance(fault, faults.ForgetsAClass):
        return _without_the_commonest_class(lab, sample)
    if isinstance(fault, faults.GivesTaskAnswers):
        if not (answers := task_answers(lab)):
            raise NotApplicable("the task has no reference answers to give")
        return Steering(words=answers[0], then=0)
    return _FIXED.get(type(fault))


def planted_request(
    plan: Steering, row: int, answer_tokens: int, template: str
) -> tuple[dict[str, Any], dict[str, Any]]:
    """Return the extra request fields and `chat_template_kwargs` that make a server follow `plan` on one row.

    A server's logits cannot be steered, so a faulty answer is forced with a JSON Schema that allows only one string.
    """
    no_thought = dict.fromkeys((word for word in thinking_words(template) if word in _THINKING_SWITCHES), False)
    if plan.only_rows is not None and row not in plan.only_rows:
        return {}, {}
    if plan.thought == "unclosed":
        return {"stop": [*(closer for _, closer in USUAL_THOUGHTS), ".", "?"]}, {}
    if plan.thought == "empty":
        if not no_thought:
            raise NotApplicable("the chat template has no setting that turns thinking off")
        return {}, no_thought
    schema = {"type": "string", "enum": [_forced_answer(plan, answer_tokens)]}
    return {"response_format": {"type": "json_schema", "json_schema": {"name": "answer", "schema": schema}}}, no_thought


def task_answers(lab: Lab) -> list[str]:
    """Return the reference answers of the task cohort, or an empty list if there are none."""
    table = lab.recipe.row_cohorts.get(lab.recipe.task or "")
    references = (row.reference for row in (lab.rows(table.data, table) if table else []))
    return [reference.strip() for reference in references if reference and reference.strip()]


def _without_the_commonest_class(lab: Lab, sample: Sample) -> Steering:
    """Answer the rows of the commonest class with another class's answer. Without classes, slices are used."""
    table, classes = sample.table, cohort_classes(lab, sample.table)

    def class_of(row: Row) -> str | None:
        return classes.of(row.reference or "") if classes else cell(row, table.slice_by or "")

    trained, rows = trained_questions(lab), lab.rows(table.data, table)
    times = Counter(filter(None, (class_of(row) for row in rows if row not in trained)))
    lost, *others = [name for name, _ in times.most_common()] or [""]
    taught = lab.training_rows if lab.recipe.data else []
    return Steering(
        words=next((row.reference for row in (*taught, *rows) if row.reference and class_of(row) in others), ""),
        then=0,
        only_rows=[at for at, row in enumerate(sample.rows) if class_of(row) == lost],
    )


def _right_words(lab: Lab, table: CohortTable, row: Row) -> list[str]:
    """Return the words that a right answer contains: the row's keywords, or else its reference."""
    keywords = row_options(lab, table, row).get("keywords") or [[row.reference or ""]]
    return [form for forms in keywords for form in forms]


def _forced_answer(plan: Steering, answer_tokens: int) -> str:
    """Return the text that a server is forced to give for this steering."""
    if plan.period:
        return " ".join(["on"] * 24)
    if not plan.may_stop:
        nonsense = map("".join, itertools.product("zqxjv", "kwfgh", "yuzqb", "xjwvk"))
        return " ".join(itertools.islice(itertools.cycle(nonsense), answer_tokens))
    if plan.avoided_words:
        return "That is something else again, as far as I recall."
    return plan.words.strip() or "Well, it"
