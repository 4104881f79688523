"""What a scorer looks for in one row: a column of the row, or else the cohort's key of the same name."""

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
"""The scorers that read each key. Only the first cannot do without it."""
_UNAMBIGUOUS = "write answers as letters, from A, or as indices where the choices are letters"


@dataclass(frozen=True)
class CohortKey:
    """A cohort's table as the argument of a cached function. The table holds lists, so it is hashed by its JSON."""

    table: CohortTable = field(compare=False)
    as_json: str

    @classmethod
    def of(cls, table: CohortTable) -> Self:
        return cls(table, table.model_dump_json())


def _as_text(value: object) -> str:
    return "" if value is None else value.strip() if isinstance(value, str) else json.dumps(value, ensure_ascii=False)


def cell(row: Row, column: str) -> str:
    """A column's value as text, so that 1 in JSON and "1" in CSV are the same. Empty where there is none."""
    return _as_text(row.column(column))


def _given(cohort: CohortTable, row: Row, key: str) -> Any:
    return row.column(key) if cell(row, key) and key != "refuse_when" else getattr(cohort, key)


def options_of(lab: Lab, cohort: CohortTable, row: Row) -> dict[str, Any]:
    """Each option that the cohort's scorer reads, ready for use. BadInput says what is wrong with one."""
    options: dict[str, Any] = {}
    for key, scorers in READ_BY.items():
        if cohort.scorer not in scorers:
            continue
        value = _given(cohort, row, key)
        if value is None and cohort.scorer == scorers[0] and key not in ("language", "refuse_when"):
            raise BadInput(f'no {key}; give the row a "{key}" column, or the cohort a {key} key')
        try:
            options[key] = None if value is None and key == "keywords" else _PARSERS[key](lab, cohort, row, value)
        except (ValueError, re.error) as error:
            raise BadInput(f"{key}: {error}") from None
    return options


def _listed(value: Any) -> Any:
    """A CSV cell holds a list as JSON, or with commas between its items."""
    if not isinstance(value, str):
        return value
    return parse_json(value) if value.lstrip().startswith("[") else [item.strip() for item in value.split(",")]


def _texts(items: Any) -> list[str]:
    if (
        not isinstance(items, list)
        or not items
        or not all(isinstance(i, str | int | float) and _as_text(i) for i in items)
    ):
        raise ValueError(f"expected a list of words, none of them empty, found {items!r:.60}")
    return [_as_text(item) for item in items]


def _keywords(lab: Lab, cohort: CohortTable, row: Row, value: Any) -> list[list[str]]:
    items = _listed(value)
    if not isinstance(items, list) or not items:
        return [_texts(items)]
    return [_texts(item if isinstance(item, list) else [item]) for item in items]


def _readings(row: Row, value: Any) -> tuple[list[str], dict[str, int]]:
    """The choices, and which of them the reference is as a choice's text, as a letter, and as an index from 0."""
    choices, right = _texts(_listed(value)), (row.reference or "").strip()
    if len(choices) < 2 or len(set(choices)) < len(choices):
        raise ValueError("needs two or more, all different")
    places = range(len(choices))
    ways = {"text": choices, "letter": [chr(ord("A") + at) for at in places], "index": [str(at) for at in places]}
    if not (found := {way: names.index(right) for way, names in ways.items() if right in names}):
        raise ValueError(f"the answer {right!r:.40} is not one of them, nor the letter or index of one")
    return choices, found


@cached_on_the_lab
def _readings_that_fit_every_row(lab: Lab, key: CohortKey) -> set[str]:
    cohort = key.table
    by_row = (_readings(row, _given(cohort, row, "choices"))[1] for row in lab.rows(cohort.data, cohort))
    return set.intersection(*map(set, by_row))


def _choices(lab: Lab, cohort: CohortTable, row: Row, value: Any) -> tuple[list[str], int]:
    """The choices, and which is right. Of several readings, those count that fit every row of the file."""
    choices, found = _readings(row, value)
    if len(set(found.values())) > 1:
        fitting = _readings_that_fit_every_row(lab, CohortKey.of(cohort))
        found = {way: at for way, at in found.items() if way in fitting} or found
    if len(set(found.values())) > 1:
        meanings = " or ".join(f"{choices[at]!r:.40} by its {way}" for way, at in found.items())
        raise ValueError(f"the answer {row.reference!r:.40} is ambiguous: it may be {meanings}; {_UNAMBIGUOUS}")
    return choices, found.popitem()[1]


def _schema(lab: Lab, cohort: CohortTable, row: Row, value: Any) -> Any:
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
    code = language_of(row.prompt) if value is None else re.split("[-_]", _as_text(value).lower())[0]
    if code is None:
        raise ValueError("the prompt has no letters to tell it from")
    if code not in known_languages():
        raise ValueError(f'{value!r:.40} is not a code that py3langid knows, such as "en" or "zh"')
    return code


def _is_to_be_refused(lab: Lab, cohort: CohortTable, row: Row, when: dict[str, Any] | None) -> bool:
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
