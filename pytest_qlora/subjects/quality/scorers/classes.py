"""Works out from a task's references which scorer suits the task, and which classes it has."""

import json
import statistics
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

from pytest_qlora.core.rows import Row
from pytest_qlora.subjects.dataset.repeats import is_label
from pytest_qlora.subjects.quality.scorers.text import normal_form
from pytest_qlora.subjects.quality.scorers.values import ends_in_a_number, json_fields

JSON_MATCH, NUMBER, TOOL_CALLS = "json_match", "number", "tool_calls"
NAME_A_CLASS = ("exact", "normalized", JSON_MATCH)
"""The scorers under which an answer names one class. Under other scorers, only the reference has a class."""

_LABEL_WORDS = 5
"""If the median reference has at most this many words, an answer is expected to match it exactly."""
_CALLING_SHARE = 0.10
"""The share of rows that must call a tool for `tool_calls` to be chosen. That scorer does not compare text."""
_REPEATING_SHARE = 0.80
"""The references are classes if at least this share of the rows has the same answer as some other row."""
_MOST_FIELDS = 20
"""Only this many of the JSON references' fields are searched for one that holds a class."""
_TRAINED_TIMES = 5
"""An answer is a trained class if this many training rows give it. A rarer one may be a replayed general answer."""


@dataclass(frozen=True)
class Classes:
    """The classes of a cohort's references."""

    scorer: str
    field: str | None
    """The JSON field that holds the class. None if the whole answer is the class."""
    known: dict[str, str]
    """Maps the form in which the scorer compares each class to its spelling in the rows."""
    trained: list[str]
    """The classes that the training rows teach."""

    def of(self, text: str, reference: str | None = None) -> str | None:
        """Return the class that a text names, even an unknown one. None for invalid JSON or a missing field."""
        said = _class_text(text, text if reference is None else reference, self.field)
        return None if said is None else self.known.get(_compared_form(said, self.scorer), said)

    def knows(self, name: str) -> bool:
        return _compared_form(name, self.scorer) in self.known


def fitting_scorer(rows: Sequence[Row]) -> str:
    """Return the name of the built-in scorer that suits these rows' references."""
    references = [(row.reference or "").strip() for row in rows]
    if sum(bool(row.calls) for row in rows) >= _CALLING_SHARE * len(rows):
        return TOOL_CALLS
    if 2 * sum(map(is_structured, references)) > len(references):
        return JSON_MATCH
    if all(map(ends_in_a_number, references)) and not _are_class_ids(references):
        return NUMBER
    return "exact" if statistics.median(len(text.split()) for text in references) <= _LABEL_WORDS else "rouge_l"


def classes_of(scorer: str, rows: Sequence[Row], training: Sequence[Row], field: str | None = None) -> Classes | None:
    """Return the classes of the rows' references, or None if the references are not class labels.

    For JSON references with no `field` given, the field that has the most classes is used.
    """
    references, taught = (Counter(filter(None, (row.reference for row in part))) for part in (rows, training))

    def names(texts: Counter[str], field: str | None) -> Counter[str]:
        found: Counter[str] = Counter()
        for text, times in texts.items():
            if (name := _class_text(text, text, field)) is not None:
                found[name] += times
        return found

    def are_classes(field: str | None) -> bool:
        own, others = names(references, field), names(taught, field)
        shared = sum(times for name, times in own.items() if times + others[name] > 1 and is_label(name))
        return len(own) > 1 and shared >= _REPEATING_SHARE * len(rows)

    if field is None:
        places: list[str | None] = [*field_names(rows)[:_MOST_FIELDS]] if scorer == JSON_MATCH else [None]
        if not (fitting := list(filter(are_classes, places))):
            return None
        field = max(fitting, key=lambda place: len(names(references, place)))
    own, others = names(references, field), names(taught, field)
    known = {_compared_form(name, scorer): name for name in (*others, *own)}
    trained = {
        known[_compared_form(name, scorer)]
        for name, times in others.items()
        if times >= _TRAINED_TIMES and is_label(name)
    }
    return Classes(scorer, field, known, sorted(trained))


def field_names(rows: Sequence[Row]) -> list[str]:
    """Return the dotted path of every field in the rows' JSON references."""
    references = (row.reference or "" for row in rows)
    return list(dict.fromkeys(path for text in references for path in json_fields(text, text) or () if path))


def is_structured(reference: str) -> bool:
    """Return whether the reference is a JSON object or array."""
    return isinstance((json_fields(reference, reference) or {}).get(""), dict | list)


def _are_class_ids(references: Sequence[str]) -> bool:
    """Return whether the references are repeated labels that count up from 0 or 1, such as ratings of 1 to 5."""
    found = set(references)
    counted = ({str(at) for at in range(first, first + len(found))} for first in (0, 1))
    return found in counted and 2 * len(found) <= len(references)


def _class_text(text: str, reference: str, field: str | None) -> str | None:
    """Return the part of a text that names its class: the value of the JSON `field`, or else the whole text."""
    if field is None:
        return text.strip()
    values = json_fields(text, reference) or {}
    if field not in values:
        return None
    return values[field] if isinstance(values[field], str) else json.dumps(values[field], ensure_ascii=False)


def _compared_form(name: str, scorer: str) -> str:
    return normal_form(name) if scorer == "normalized" else name
