"""Removing the text of rows and answers from evidence, in such a way that verdicts can still be recomputed."""

import json
import re
from collections.abc import Iterator
from typing import Any

from pytest_qlora.core.frozen import plain
from pytest_qlora.core.verdict import Verdict, Violation
from pytest_qlora.gate.receipt import Evidence
from pytest_qlora.gate.recomputing import codes, evidence_type, recompute

WITHHELD = "[withheld"

_TEXT_FIELD = re.compile(
    r"prompt|reference|text|answer|completion|content|sample|example|excerpt|comment|piece|output|reply|group|slice"
    r"|reasoning|arguments"
)
_TOKEN_FIELD = re.compile(r"^tokens$|_ids$|^ids$|^labels$")
_NAME = re.compile(r"[A-Za-z_][A-Za-z0-9_.*/:+-]*|[0-9a-f]{16,}|\d+(\.\d+)+(\+\w+)?|-Infinity|")
"""Matches a string that looks like a module's or file's name, a dtype, a digest or a version."""


def withhold(verdict: Verdict, evidence: Evidence, public: set[str], private: set[str]) -> tuple[Verdict, Evidence]:
    """Return the verdict and evidence without private text. The verdict is recomputed, so that it quotes none.

    If the check needs the text, only the violation codes and numeric limits are kept, and the evidence is dropped.
    """
    reader = evidence_type(verdict.check, evidence.kind)
    try:
        vocabulary = set(strings_in(reader.json_schema())) if reader else set()
        kept = evidence.model_copy(update={"data": _Withholder(public | vocabulary, private)(evidence.data)})
        again = recompute(verdict.check, plain(verdict.limits), kept)
        if again is not None and codes(again) == codes(verdict):
            return again, kept
    except Exception:  # The check needs the text, and may fail without it in any way.
        pass
    note = f"{WITHHELD}: the verdict rests on examples' text]"

    def blank(found: Violation) -> Violation:
        return Violation(code=found.code, message=note)

    bare = Verdict(note, [blank(found) for found in verdict.violations], verdict.doubt and blank(verdict.doubt))
    bare.check, bare.unverified = verdict.check, verdict.unverified
    bare.limits = {name: limit for name, limit in verdict.limits.items() if isinstance(limit, int | float)}
    return bare, Evidence(kind="Withheld", source=evidence.source, data=None)


def strings_in(value: Any) -> Iterator[str]:
    """Yield every string in nested JSON data, keys included."""
    if isinstance(value, str):
        yield value
    elif isinstance(value, dict | list):
        for item in (*value, *(value.values() if isinstance(value, dict) else ())):
            yield from strings_in(item)


class _Withholder:
    """Replaces each string in any evidence with a number, unless it is known to be public or looks like a name.

    Equal texts get equal numbers, which is all that a check needs. A hash would not do, as guessing could undo it.
    """

    def __init__(self, public: set[str], private: set[str]) -> None:
        self.public, self.private = public, private
        self.numbers: dict[object, int] = {}

    def _number(self, text: object) -> int:
        return self.numbers.setdefault(text, len(self.numbers) + 1)

    def __call__(self, value: Any, field: str = "") -> Any:
        if field == "arguments":  # The numbers in a tool call are private content too.
            value = json.dumps(value, sort_keys=True)
        if isinstance(value, dict):
            # A key is a field's name, or else data such as the value of a column.
            return {key if key.isdigit() else self(key): self(item, key) for key, item in value.items()}
        if isinstance(value, list):
            if _TOKEN_FIELD.search(field) and value and all(type(item) is int for item in value):
                return [self._number(tuple(value))]
            return [self(item, field) for item in value]
        if not isinstance(value, str) or not value.strip():
            return value
        is_text = _TEXT_FIELD.search(field) is not None
        if not is_text and (value in self.public or (_NAME.fullmatch(value) and value not in self.private)):
            return value
        return f"{WITHHELD} {self._number(value)}]"
