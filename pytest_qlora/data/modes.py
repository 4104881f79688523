"""Finding a chat template's modes, such as thinking on and off, and the mode that a set of rows is written in."""

import re
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

from pytest_qlora.core.errors import BadInput
from pytest_qlora.core.rows import Row
from pytest_qlora.data.encoding import encode_prompt, encode_row
from pytest_qlora.data.templating import probe_reply, template_source

_THINKING_WORD = re.compile(r"\b\w*(?:think|reason)\w*\b")


def thinking_words(text: str) -> list[str]:
    """List the words in a template that may be the name of a switch for thinking."""
    return sorted(set(_THINKING_WORD.findall(text)))


def modes_of(tokenizer: Any) -> list[dict[str, Any]]:
    """List the template's modes: the default, then one setting of a switch for each different prompt it can write."""
    if not tokenizer.chat_template:
        return []
    switched = ({word: on} for word in thinking_words(template_source(tokenizer)) for on in (False, True))
    by_prompt: dict[str, dict[str, Any]] = {}
    for mode in ({}, *switched):
        by_prompt.setdefault(probe_reply(tokenizer, None, mode)[0], mode)
    return [mode for prompt, mode in by_prompt.items() if prompt or not mode]


def fitting_mode(rows: Sequence[Row], tokenizer: Any) -> dict[str, Any]:
    """Return the mode in which the served prompt is a prefix of the most rows, as a trainer renders them.

    The default mode wins a tie, since a server uses it unless told otherwise.
    """

    def fits(mode: dict[str, Any]) -> int:
        found = 0
        for row in rows:
            with suppress(BadInput):  # The data contract reports a row that the template refuses.
                prompt = encode_prompt(row.asked_with(mode), tokenizer)
                found += encode_row(row, tokenizer)["input_ids"][: len(prompt)] == prompt
        return found

    return max(modes_of(tokenizer), key=fits, default={})
