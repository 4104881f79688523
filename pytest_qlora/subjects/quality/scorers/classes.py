"""What kind of task some references make: which scorer suits them, and which classes they have."""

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
"""Scorers under which an answer names one class. Under the others a row's class only says what it is about."""

_LABEL_WORDS = 5
"""Up to this length an answer can be expected word for word."""
_CALLING_SHARE = 0.10
"""With fewer rows that call a tool, the task is mostly words, which the scorer of calls does not compare."""
_REPEATING_SHARE = 0.80
"""References are classes where this share of them is some other row's answer too."""
_MOST_FIELDS = 20
"""Of these first fields, one is looked for that holds a class."""
_TRAINED_TIMES = 5
"""An answer that fewer training rows give may be a replayed general answer, and not a class."""


def fitting_scorer(rows: Sequence[Row]) -> str:
    references = [(row.reference or "").strip() for row in rows]
    if sum(bool(row.calls) for row in rows) >= _CALLING_SHARE * len(rows):
        return TOOL_CALLS
    if 2 * sum(map(is_structured, references)) > len(references):
        return JSON_MATCH
    if all(map(ends_in_a_number, references)) and not _are_class_ids(references):
        return NUMBER
    return "exact" if statistics.median(len(text.split()) for text in references) <= _LABEL_WORDS else "rouge_l"


def is_structured(reference: str) -> bool:
    return isinstance((json_fields(reference, reference) or {}).get(""), dict | list)


def _are_class_ids(references: Sequence[str]) -> bool:
    """Such as 0 to 76, or ratings of 1 to 5."""
    found = set(references)
    counted = ({str(at) for at in range(first, first + len(found))} for first in (0, 1))
    return found in counted and 2 * len(found) <= len(references)


@dataclass(frozen=True)
class Classes:
    scorer: str
    field: str | None
    known: dict[str, str]
    """Each class as the rows spell it, by the form in which the scorer compares it."""
    trained: list[str]
    """Those that the training rows teach."""

    def of(self, text: str, reference: str | None = None) -> str | None:
        """The class that a text names, known or not. None for JSON that cannot be read or lacks the field."""
        said = _said(text, text if reference is None else reference, self.field)
        return None if said is None else self.known.get(_key(said, self.scorer), said)

    def knows(self, name: str) -> bool:
        return _key(name, self.scorer) in self.known


def _said(text: str, reference: str, field: str | None) -> str | None:
    if field is None:
        return text.strip()
    values = json_fields(text, reference) or {}
    if field not in values:
        return None
    return values[field] if isinstance(values[field], str) else json.dumps(values[field], ensure_ascii=False)


def _key(name: str, scorer: str) -> str:
    return normal_form(name) if scorer == "normalized" else name


def field_names(rows: Sequence[Row]) -> list[str]:
    references = (row.reference or "" for row in rows)
    return list(dict.fromkeys(path for text in references for path in json_fields(text, text) or () if path))


def classes_of(scorer: str, rows: Sequence[Row], training: Sequence[Row], field: str | None = None) -> Classes | None:
    """None unless the references are classes. Of JSON, without `field`, the field that has the most classes counts."""
    references, taught = (Counter(filter(None, (row.reference for row in part))) for part in (rows, training))

    def names(texts: Counter[str], field: str | None) -> Counter[str]:
        found: Counter[str] = Counter()
        for text, times in texts.items():
            if (name := _said(text, text, field)) is not None:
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
    known = {_key(name, scorer): name for name in (*others, *own)}
    trained = {
        known[_key(name, scorer)] for name, times in others.items() if times >= _TRAINED_TIMES and is_label(name)
    }
    return Classes(scorer, field, known, sorted(trained))
