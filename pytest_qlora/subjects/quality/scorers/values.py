"""Scorers that compare an answer's value rather than its spelling: JSON, numbers and tool calls."""

import json
import re
from collections import Counter
from collections.abc import Hashable, Iterable, Iterator
from decimal import Decimal
from fractions import Fraction
from typing import Any

from pytest_qlora.core.reply import Reply, ToolCall
from pytest_qlora.core.rows import Row
from pytest_qlora.subjects.quality.scorers.text import Example, exact, folded, is_json

_FENCED = re.compile(r"\s*```(?:json)?\s*\n(.*?)\s*```\s*", re.DOTALL | re.IGNORECASE)
_DECIMAL = r"(?:(?:\d{1,3}(?:,\d{3})+(?!\d)|\d+)(?:\.\d+)?|(?<![\w.])\.\d+)(?:e[-+]?\d{1,3}(?!\d))?"
_NUMBER = re.compile(rf"(?P<minus>(?<![\w)])-[$€£]?)?(?P<size>{_DECIMAL})(?:/(?P<under>0*[1-9]\d*)(?!\.?\d))?")
_AS_AN_ANSWER = re.compile(rf"(?:^|####|=|\banswer(?: is)?:?|\\boxed\{{)[\s$€£*]*(?!0\d){_NUMBER.pattern}[\s%.*$}}]*$")


def json_match(example: Example, completion: str) -> bool:
    """Pass if the answer and the reference are equal as JSON. A reference that is not JSON is compared as text."""
    return matching_fields(example["reference"], completion).get("", False) or exact(example, completion)


def number(example: Example, completion: str) -> bool:
    """Pass if the last number in the answer equals the last number in the reference."""
    wanted = final_number(example["reference"])
    return wanted is not None and final_number(completion) == wanted


def makes_the_calls(row: Row, reply: Reply) -> bool:
    """Pass if the reply makes exactly the reference's tool calls, in any order.

    If the reference has no calls, the reply must make none and must answer in words.
    """
    if row.calls:
        return _counted(reply.tool_calls) == _counted(row.calls)
    answers = bool(reply.text.strip()) or not (reply.open_thought or (row.reference or "").strip())
    return answers and not (reply.tool_calls or reply.call_text)


def json_fields(text: str, reference: str) -> dict[str, Any] | None:
    """Return the values of a JSON text by dotted path, with the whole value under "". None if it is not JSON.

    A code fence around the text is removed only if the reference has one too.
    """
    if _FENCED.fullmatch(reference) and (fenced := _FENCED.fullmatch(text)):
        text = fenced[1]
    if not is_json({}, text):
        return None
    value = json.loads(text)
    try:
        comparable(value)
    except RecursionError:  # The JSON parser accepts deeper nesting than Python's recursion limit allows.
        return None
    return dict(_leaves(value, "")) | {"": value}


def matching_fields(reference: str, completion: str) -> dict[str, bool]:
    """Return whether the answer has the reference's value in each field, and as a whole under "".

    The result is empty if the reference is not JSON.
    """
    wanted, given = json_fields(reference, reference) or {}, json_fields(completion, reference) or {}
    return {path: path in given and comparable(given[path]) == comparable(value) for path, value in wanted.items()}


def comparable(value: Any) -> Hashable:
    """Return a hashable form for comparing JSON values. Key order is ignored and 2 equals 2.0, but true is not 1."""
    if isinstance(value, dict):
        return frozenset((key, comparable(item)) for key, item in value.items())
    if isinstance(value, list):
        return ("list", *map(comparable, value))
    return (isinstance(value, bool), value)


def final_number(text: str) -> Fraction | None:
    """Return the value of the last number in the text, or None if it has no number."""
    found = list(_NUMBER.finditer(folded(text)))
    if not found:
        return None
    size, under = (Fraction(Decimal(part.replace(",", ""))) for part in (found[-1]["size"], found[-1]["under"] or "1"))
    return size / under * (-1 if found[-1]["minus"] else 1)


def ends_in_a_number(reference: str) -> bool:
    """Return whether the reference is a number or ends in a numeric result. Dates, versions and 007 do not count."""
    return _AS_AN_ANSWER.search(folded(reference).strip()) is not None


def _leaves(value: Any, path: str) -> Iterator[tuple[str, Any]]:
    if isinstance(value, dict) and value:
        for key, item in value.items():
            yield from _leaves(item, f"{path}.{key}" if path else key)
    else:
        yield path, value


def _counted(calls: Iterable[ToolCall]) -> Counter[Hashable]:
    return Counter((call.name, comparable(call.arguments)) for call in calls)
