"""Turns a model's answers into scores, and validates a cohort's scoring settings."""

import math
import numbers
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from pytest_qlora.core.errors import BadInput
from pytest_qlora.core.recipe import CohortTable
from pytest_qlora.core.reply import Reply
from pytest_qlora.core.rows import Row, key_of
from pytest_qlora.core.text import nearest
from pytest_qlora.core.usercode import load_function
from pytest_qlora.engine.evidence import Completions, Forced, Generation
from pytest_qlora.lab.jobs import UserFunction
from pytest_qlora.lab.lab import Lab, cached_on_the_lab
from pytest_qlora.subjects.quality.descriptions import BY_LOGITS
from pytest_qlora.subjects.quality.evidence import Answer
from pytest_qlora.subjects.quality.scorers import refusal, text, values
from pytest_qlora.subjects.quality.scorers.classes import (
    JSON_MATCH,
    NAME_A_CLASS,
    NUMBER,
    TOOL_CALLS,
    Classes,
    classes_of,
    field_names,
)
from pytest_qlora.subjects.quality.scorers.options import READ_BY, CohortKey, cell, options_of

Scorer = Callable[[Mapping[str, Any], str], Any]

LIKELIHOOD = "likelihood"
"""Scores the geometric mean probability that a model gives the tokens of the base's own answer, from 0 to 1."""
PERPLEXITY, MULTIPLE_CHOICE, KL, STOP_RATE = "perplexity", "multiple_choice", "kl", "stop_rate"

NEED_A_REFERENCE: dict[str, Scorer] = {
    "exact": text.exact,
    "contains": text.contains,
    "normalized": text.normalized,
    JSON_MATCH: values.json_match,
    NUMBER: values.number,
    "rouge_l": text.rouge_l,
    "chrf": text.chrf,
}
_TEXT_SCORERS: dict[str, Scorer] = NEED_A_REFERENCE | {
    "keywords": text.keywords,
    "regex": text.regex,
    "json": text.is_json,
    "json_schema": text.json_schema,
    "language": text.language,
    "refusal": refusal.refusal,
    "over_refusal": refusal.over_refusal,
    "admits_ignorance": refusal.admits_ignorance,
}
BUILT_IN = (*_TEXT_SCORERS, TOOL_CALLS, STOP_RATE, *sorted(BY_LOGITS))


def score(lab: Lab, cohort: CohortTable, rows: Sequence[Row], completions: Completions) -> list[Answer]:
    """Score each row's completion with the cohort's scorer. A row whose logits were not finite scores NaN."""
    generations = completions.generations
    if cohort.scorer == LIKELIHOOD:
        return [
            _scored_answer(math.exp(nats), generations.get(at))
            for at, nats in enumerate(completions.log_likelihoods or [])
        ]
    if cohort.scorer in BY_LOGITS:
        if completions.forced is None:
            raise BadInput(f"the {cohort.scorer} scorer needs the model's logits, but only its text is available")
        return [
            _score_forced(lab, cohort, row, forced, generations.get(at))
            for at, (row, forced) in enumerate(zip(rows, completions.forced, strict=True))
        ]

    def score_reply(row: Row, generation: Generation) -> float:
        if not generation.finite:
            return math.nan
        if cohort.scorer == STOP_RATE:
            return float(not generation.truncated)
        if cohort.scorer == TOOL_CALLS:
            return float(values.makes_the_calls(row, generation))
        scorer = _TEXT_SCORERS.get(cohort.scorer) or _users_scorer(lab, lab.function(cohort.scorer))
        return _call_scorer(lab, scorer, cohort, row, generation)

    return [_scored_answer(score_reply(row, generations[at]), generations[at]) for at, row in enumerate(rows)]


def with_class_and_fields(answer: Answer, row: Row, scorer: str, classes: Classes | None) -> Answer:
    """Add to a scored answer the class that it names and, for JSON, which of its fields are right."""
    reference, found = row.reference or "", dict[str, Any]()
    if classes and scorer in NAME_A_CLASS and (name := classes.of(answer.written, reference)) is not None:
        found |= {"answer_class": name, "unknown_class": not classes.knows(name)}
    if scorer == JSON_MATCH and (fields := values.matching_fields(reference, answer.written)):
        found["fields"] = {path: right for path, right in fields.items() if path}
        found["valid_json"] = values.json_fields(answer.written, reference) is not None
    return answer.model_copy(update=found)


def cohort_classes(lab: Lab, cohort: CohortTable) -> Classes | None:
    """Return the classes of a cohort's references, or None if the references are not class labels."""
    return _cached_classes(lab, CohortKey.of(cohort))


def row_options(lab: Lab, cohort: CohortTable, row: Row) -> dict[str, Any]:
    """Return the scorer's options for a row. Unlike `options_of`, an error names the file and the line."""
    try:
        return options_of(lab, cohort, row)
    except BadInput as error:
        raise BadInput(f"{cohort.data}, line {row.line}: {error}") from None


@cached_on_the_lab
def cohort_problems(lab: Lab, name: str) -> list[str]:
    """List the problems that would keep a cohort's rows from being scored, sliced or grouped. No model is loaded."""
    return [f"cohorts.{name}.{found}" for found in _problems(lab, lab.recipe.cohorts[name])]


def _problems(lab: Lab, cohort: CohortTable) -> Iterator[str]:
    for key, scorers in READ_BY.items():
        if getattr(cohort, key) is not None and cohort.scorer not in scorers:
            yield f'{key}: has no effect on the scorer "{cohort.scorer}"; "{scorers[0]}" reads it'
    if cohort.class_field and cohort.scorer != JSON_MATCH:
        yield f'class_field: has no effect on the scorer "{cohort.scorer}"; "{JSON_MATCH}" reads it'
    if cohort.starter and cohort.scorer in BY_LOGITS:
        yield f'starter: needs a scorer that reads what the model says, and "{cohort.scorer}" does not'
    if cohort.scorer in BUILT_IN and cohort.score_range != [0, 1]:
        yield f'score_range: the scorer "{cohort.scorer}" gives 0 to 1'
    try:
        rows = lab.rows(cohort.data, cohort)
        for row in rows:
            row_options(lab, cohort, row)
            if cohort.scorer == PERPLEXITY and row.messages[-1]["role"] != "assistant":
                raise BadInput(f"{cohort.data}, line {row.line}: no answer to take the perplexity of")
            if cohort.scorer == NUMBER and values.final_number(row.reference or "") is None:
                raise BadInput(f"{cohort.data}, line {row.line}: the answer has no number to compare with")
            if cohort.scorer == TOOL_CALLS and not row.answered:
                raise BadInput(f"{cohort.data}, line {row.line}: no answer to take the expected tool calls from")
    except BadInput as error:
        yield f"data: {error}"
        return
    for key in ("slice_by", "group_by"):
        if (column := getattr(cohort, key)) and not any(cell(row, column) for row in rows):
            yield f'{key}: no row of {cohort.data} has a "{column}"{nearest(column, rows[0].columns)}'
    if cohort.scorer == JSON_MATCH and (field := cohort.class_field) and field not in (fields := field_names(rows)):
        yield f'class_field: no answer in {cohort.data} has a field "{field}"{nearest(field, fields)}'
    if cohort.refuse_when and not any(row_options(lab, cohort, row).get("refuse_when", True) for row in rows):
        yield f"refuse_when: no row of {cohort.data} has these values"


@cached_on_the_lab
def _cached_classes(lab: Lab, key: CohortKey) -> Classes | None:
    cohort, training = key.table, lab.training_rows if lab.recipe.data else []
    return classes_of(cohort.scorer, lab.rows(cohort.data, cohort), training, cohort.class_field)


def _scored_answer(value: float, generation: Generation | None, **measures: float) -> Answer:
    if generation is None:
        return Answer(score=value, measures=measures)
    return Answer(**generation.parts(), score=value, tokens=len(generation.tokens), measures=measures)


def _score_forced(
    lab: Lab, cohort: CohortTable, row: Row, forced: list[Forced], generation: Generation | None
) -> Answer:
    """Score a row from the log-probabilities of given text, for the perplexity, multiple-choice and KL scorers."""
    if not all(math.isfinite(answer.nats) for answer in forced):
        return Answer(score=math.nan)
    if cohort.scorer == MULTIPLE_CHOICE:
        choices, right = row_options(lab, cohort, row)["choices"]
        nats = [answer.nats for answer in forced]
        # A tie counts as wrong. Otherwise a model that cannot tell the choices apart could pass by their order.
        picked = max(range(len(nats)), key=lambda at: (nats[at], at != right))
        confidence = 1 / sum(math.exp(other - nats[picked]) for other in nats)
        answer = _scored_answer(float(picked == right), generation, confidence=confidence)
        return answer.model_copy(update={"chosen_text": choices[picked]})
    (only,) = forced
    value = math.exp(-abs(only.nats) / only.tokens)
    return _scored_answer(value, generation, nats=only.nats, tokens=only.tokens)


@cached_on_the_lab
def _users_scorer(lab: Lab, function: UserFunction) -> Scorer:
    return load_function(function.reference, function.root)


def _call_scorer(lab: Lab, scorer: Scorer, cohort: CohortTable, row: Row, reply: Reply) -> float:
    """Call a text scorer on one reply, and check that it returns a number within the cohort's score range."""
    where = f"{cohort.scorer}, on line {row.line} of {cohort.data},"
    example: dict[str, Any] = {"prompt": row.prompt, "messages": row.messages, "reference": row.reference}
    example |= {"reply": Reply(**reply.parts())} | {key_of(name): value for name, value in row.columns.items()}
    example |= row.columns
    completion = reply.written
    if cohort.scorer in NEED_A_REFERENCE:
        completion = reply.spoken if "tool_calls" in row.messages[-1] else completion
        example["reference"] = row.reference or ""  # This overrides any column that is named "reference".
    example |= row_options(lab, cohort, row)
    try:
        value = scorer(example, completion)
    except Exception as error:
        raise BadInput(f"{where} raised {type(error).__name__}: {error}") from error
    if not isinstance(value, numbers.Real | np.bool_):
        raise BadInput(f"{where} returned {value!r:.40}; a score is a number or a bool")
    low, high = cohort.score_range
    if math.isfinite(value) and not low - 1e-9 <= float(value) <= high + 1e-9:
        raise BadInput(
            f"{where} returned {value}, outside {low:g} to {high:g}; set the cohort's score_range = [lowest, highest]"
        )
    return min(max(float(value), low), high) if math.isfinite(value) else math.nan
