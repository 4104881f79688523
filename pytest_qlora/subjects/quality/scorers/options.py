"""Reads a scorer's options for one row, such as `keywords`. A row's column overrides the cohort's key of that name."""

import functools
import json
import re
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, Self

from pytest_qlora.core.errors import BadInput
from pytest_qlora.core.limits import parse_json
from pytest_qlora.core.recipe import CohortTable
from pytest_qlora.core.rows import Row, cell_key
from pytest_qlora.lab.lab import Lab, cached_on_the_lab
from pytest_qlora.subjects.quality.scorers.text import known_languages, language_of

READ_BY = {
    "keywords": ("keywords", "over_refusal", "refusal"),
    "pattern": ("regex",),
    "json_schema": ("json_schema",),
    "language": ("language",),
    "choices": ("multiple_choice",),
    "refuse_when": ("refusal",),
}
"""The scorers that read each option.

The first one needs a value, except that `language` and `refuse_when` have defaults.
"""
_AMBIGUITY_FIX = "write answers as letters, from A, or as indices where the choices are letters"


@dataclass(frozen=True)
class CohortKey:
    """A cohort's table as the argument of a cached function. The table holds lists, so it is hashed by its JSON."""

    table: CohortTable = field(compare=False)
    as_json: str

    @classmethod
    def of(cls, table: CohortTable) -> Self:
        return cls(table, table.model_dump_json())


def options_of(lab: Lab, cohort: CohortTable, row: Row) -> dict[str, Any]:
    """Return the parsed options that the cohort's scorer reads for this row. Raise BadInput if one is invalid."""
    options: dict[str, Any] = {}
    for key, scorers in READ_BY.items():
        if cohort.scorer not in scorers:
            continue
        value = _raw_option(cohort, row, key)
        if value is None and cohort.scorer == scorers[0] and key not in ("language", "refuse_when"):
            raise BadInput(f'no {key}; give the row a "{key}" column, or the cohort a {key} key')
        try:
            options[key] = None if value is None and key == "keywords" else _PARSERS[key](lab, cohort, row, value)
        except (ValueError, re.error) as error:
            raise BadInput(f"{key}: {error}") from None
    return options


def cell(row: Row, column: str) -> str:
    """Return a column's value as text, so that 1 in JSON equals "1" in CSV. Return "" if the row has no value."""
    return _as_text(row.column(column))


def _as_text(value: object) -> str:
    return "" if value is None else value.strip() if isinstance(value, str) else json.dumps(value, ensure_ascii=False)


def _raw_option(cohort: CohortTable, row: Row, key: str) -> Any:
    """Return an option's raw value from the row, or else from the cohort. Only a cohort can set `refuse_when`."""
    return row.column(key) if cell(row, key) and key != "refuse_when" else getattr(cohort, key)


def _as_list(value: Any) -> Any:
    """Parse a list from a CSV cell, which has either JSON or items with commas between. Other values are unchanged."""
    if not isinstance(value, str):
        return value
    return parse_json(value) if value.lstrip().startswith("[") else [item.strip() for item in value.split(",")]


def _as_texts(items: Any) -> list[str]:
    if (
        not isinstance(items, list)
        or not items
        or not all(isinstance(i, str | int | float) and _as_text(i) for i in items)
    ):
        raise ValueError(f"expected a list of words, none of them empty, found {items!r:.60}")
    return [_as_text(item) for item in items]


def _keywords(lab: Lab, cohort: CohortTable, row: Row, value: Any) -> list[list[str]]:
    """Return the accepted spellings of each keyword."""
    items = _as_list(value)
    if not isinstance(items, list) or not items:
        return [_as_texts(items)]
    return [_as_texts(item if isinstance(item, list) else [item]) for item in items]


def _choices(lab: Lab, cohort: CohortTable, row: Row, value: Any) -> tuple[list[str], int]:
    """Return the choices and the position of the right one.

    If the reference is ambiguous, only the readings that fit every row of the file are considered.
    """
    choices, found = _readings(row, value)
    if len(set(found.values())) > 1:
        fitting = _readings_that_fit_every_row(lab, CohortKey.of(cohort))
        found = {way: at for way, at in found.items() if way in fitting} or found
    if len(set(found.values())) > 1:
        meanings = " or ".join(f"{choices[at]!r:.40} by its {way}" for way, at in found.items())
        raise ValueError(f"the answer {row.reference!r:.40} is ambiguous: it may be {meanings}; {_AMBIGUITY_FIX}")
    return choices, found.popitem()[1]


def _readings(row: Row, value: Any) -> tuple[list[str], dict[str, int]]:
    """Return the choices, and the position of the right one under each possible reading of the reference.

    The reference can be read as a choice's text, as a letter from A, or as an index from 0.
    """
    choices, right = _as_texts(_as_list(value)), (row.reference or "").strip()
    if len(choices) < 2 or len(set(choices)) < len(choices):
        raise ValueError("needs two or more choices, all different")
    places = range(len(choices))
    ways = {"text": choices, "letter": [chr(ord("A") + at) for at in places], "index": [str(at) for at in places]}
    if not (found := {way: names.index(right) for way, names in ways.items() if right in names}):
        raise ValueError(f"the answer {right!r:.40} is not one of them, nor the letter or index of one")
    return choices, found


@cached_on_the_lab
def _readings_that_fit_every_row(lab: Lab, key: CohortKey) -> set[str]:
    cohort = key.table
    by_row = (_readings(row, _raw_option(cohort, row, "choices"))[1] for row in lab.rows(cohort.data, cohort))
    return set.intersection(*map(set, by_row))


def _schema(lab: Lab, cohort: CohortTable, row: Row, value: Any) -> Any:
    """Return a validator for a JSON Schema that is given as a table, as JSON text or as a file's path."""
    if not isinstance(value, str):
        return _validator(json.dumps(value))
    return _validator(value) if value.lstrip().startswith("{") else _validator_from_file(lab, value)


@cached_on_the_lab
def _validator_from_file(lab: Lab, location: str) -> Any:
    try:
        return _validator(lab.read_input(location).removeprefix("\ufeff"))
    except OSError as error:
        raise ValueError(f"cannot read {location}: {error.strerror}") from None


@functools.lru_cache(maxsize=256)
def _validator(text: str) -> Any:
    from jsonschema import Draft202012Validator, SchemaError, validators
    from referencing import Registry

    schema = parse_json(text)
    if not isinstance(schema, dict):
        raise ValueError(f"expected an object, found {text:.40}")
    kind = validators.validator_for(schema, default=Draft202012Validator)
    try:
        kind.check_schema(schema)
    except SchemaError as error:
        raise ValueError(f"not a JSON Schema: {error.message}") from None
    return kind(schema, registry=Registry())  # Without a registry, jsonschema fetches whatever a $ref names.


def _language(lab: Lab, cohort: CohortTable, row: Row, value: Any) -> str:
    """Return the code of the language that the answer should be in. The default is the prompt's language."""
    code = language_of(row.prompt) if value is None else re.split("[-_]", _as_text(value).lower())[0]
    if code is None:
        raise ValueError("the prompt has no letters, so its language cannot be detected")
    if code not in known_languages():
        raise ValueError(f'{value!r:.40} is not a code that py3langid knows, such as "en" or "zh"')
    return code


def _is_to_be_refused(lab: Lab, cohort: CohortTable, row: Row, when: dict[str, Any] | None) -> bool:
    """Return whether the row has the column values that `refuse_when` lists. Without that key, every row does."""
    for column, values in (when or {}).items():
        if not cell(row, column):
            raise ValueError(f'the row has no "{column}"')
        if cell_key(row.column(column)) not in map(cell_key, values if isinstance(values, list) else [values]):
            return False
    return True


_PARSERS: dict[str, Callable[[Lab, CohortTable, Row, Any], Any]] = {
    "keywords": _keywords,
    "pattern": lambda lab, cohort, row, value: re.compile(str(value)),
    "json_schema": _schema,
    "language": _language,
    "choices": _choices,
    "refuse_when": _is_to_be_refused,
}
