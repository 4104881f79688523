"""Check that the chat template and the tokenizer preserve each row. The audit and the label masks both use this.

The rendered and supervised text must contain everything in the row and nothing else, must match what a server would
send, and must come back from the tokenizer unchanged.
"""

import json
import re
import unicodedata
from collections.abc import Collection, Iterator
from typing import Any

from pytest_qlora.core.rows import Message, Row, cell_key, key_of
from pytest_qlora.core.text import excerpt
from pytest_qlora.data.encoding import Tokenized
from pytest_qlora.data.reading.turns import TRAIN_FLAGS
from pytest_qlora.data.templating import (
    REASONING_KEYS,
    Rendered,
    clock_macro,
    probe_text,
    reads_the_clock,
    template_source,
)
from pytest_qlora.subjects.dataset.evidence import Tally
from pytest_qlora.subjects.dataset.tokens import quoted, stop_position

_THINK_TAGS = re.compile(r"</?think>")
_SWITCHES = re.compile(r"/(no_?)?think\b|/system_override\b")
"""Switches that some templates obey and then remove from the turn."""
_COMMON_TURN_OPENING = re.compile(r"<\|(im_start|begin_of_text|start_header_id|user|system)\|>|<start_of_turn>")
_OPENING_CHARACTERS = 16
"""How many characters before an answer's start are searched as well.

If training opens an answer differently from a server, its first characters may be mistaken for the opening.
"""
_PARTIAL_TRAINING_KEYS = ("train_detail", "training_detail")
"""Keys of a turn that ask for training on only a part of it."""

Findings = Iterator[tuple[str, str]]
"""The kind of each finding, and a note about the row."""


def check_template_date(tokenizer: Any, tally: Tally) -> None:
    """Record a finding if the template's output depends on the date.

    A template may mention the clock without printing it, so it is rendered with two different dates.
    """
    if reads_the_clock(source := template_source(tokenizer)):
        clocks = (clock_macro(f"day {day}") for day in (1, 2))
        first, second = (probe_text(tokenizer, chat_template=clock + source) for clock in clocks)
        if first != second or not first:
            tally.add("template_date", None)


class TemplateChecker:
    """Records what the chat template and the tokenizer do wrong to each row."""

    def __init__(self, tokenizer: Any, stops: Collection[int], tally: Tally) -> None:
        self.tokenizer, self.stops, self.tally = tokenizer, stops, tally
        self._two_bos, self._unknown = [tokenizer.bos_token_id] * 2, tokenizer.unk_token_id
        probe = probe_text(tokenizer) if tokenizer.chat_template else ""
        special = {token.content for token in tokenizer.added_tokens_decoder.values() if token.special}
        marking = {token for token in special if token in probe} | {tokenizer.bos_token, tokenizer.eos_token}
        self._markers = tuple(token for token in marking if token and not re.search("think|thought|channel", token))
        cue = probe.partition("QUESTION")[2].partition("ANSWER")[0].strip()
        self._endings = self._markers + (cue,) * (len(cue) > 4)

    def check(self, row: Row, tokenized: Tokenized) -> None:
        found = [
            *self._end_token_findings(tokenized),
            *self._turn_findings(row),
            *self._tokenizer_findings(row, tokenized),
        ]
        found += _template_findings(row, tokenized.rendered) if tokenized.rendered else ()
        for kind, note in dict(reversed(found)).items():
            self.tally.add(kind, row.line, note if kind == "stop_token" or not note else f"line {row.line} {note}")

    def _end_token_findings(self, tokenized: Tokenized) -> Findings:
        ids = tokenized.ids
        if ids[:2] == self._two_bos:
            yield "double_bos", ""
        for start, end in tokenized.answers:
            if stop_position(ids, (start, end), self.stops) is None:
                yield "stop_token", "" if self.tally.rows["stop_token"] else self._describe_ending(ids[start:end])
                break

    def _describe_ending(self, answer: list[int]) -> str:
        """Describe how an answer ends, and which tokens would stop generation."""
        ending, stops = (excerpt(self.tokenizer.decode(ids)) for ids in (answer[-2:], list(self.stops)))
        return f"the first ends in {ending} {answer[-2:]}, and generation stops at {stops} {list(self.stops)}"

    def _turn_findings(self, row: Row) -> Findings:
        for turn in () if row.is_text else row.messages:
            text = turn["content"].strip()
            if text.startswith(self._markers) or text.endswith(self._endings) or _COMMON_TURN_OPENING.match(text):
                yield "templated_twice", f"has {quoted(text)}"
            elif marker := next((marker for marker in self._markers if marker in text), None):
                yield "special_token", f"has {excerpt(marker)}"
            if flag := next(_ignored_flags(turn), None):
                yield "turn_flags", f"has {flag}"

    def _tokenizer_findings(self, row: Row, tokenized: Tokenized) -> Findings:
        decoded = self.tokenizer.decode(tokenized.ids, skip_special_tokens=False, clean_up_tokenization_spaces=False)
        rendered = tokenized.rendered
        for text in (turn["content"].strip() for turn in row.messages):
            if text in decoded or (rendered and text not in rendered.text) or _nfc(text) in _nfc(decoded):
                continue
            ids = self.tokenizer(text, add_special_tokens=False, verbose=False)["input_ids"]
            alone = self.tokenizer.decode(ids, skip_special_tokens=False, clean_up_tokenization_spaces=False)
            lost = len(alone.split()) < len(text.split()) or len(_letters_and_digits(alone)) < len(
                _letters_and_digits(text)
            )
            kind = "text_lost" if lost and self._unknown not in ids else "text_changed"
            yield kind, f"comes back as {quoted(alone)}"
            break


def _nfc(text: str) -> str:
    return unicodedata.normalize("NFC", text)


def _letters_and_digits(text: str) -> str:
    return re.sub(r"[\W_]+", "", unicodedata.normalize("NFKC", text))


def _ignored_flags(turn: Message) -> Iterator[str]:
    """Yield the turn's training flags that training ignores. The only supported flag switches off a whole answer."""
    for key, value in turn.items() if len(turn) > 2 else ():
        supported = ("", "0", "false", *("1", "true") * (turn["role"] == "assistant"))
        if (key_of(key) in TRAIN_FLAGS and cell_key(value) not in supported) or (
            key_of(key) in _PARTIAL_TRAINING_KEYS and value
        ):
            yield f"{excerpt(key, 30)} on a turn of the {turn['role']}"


def _template_findings(row: Row, rendered: Rendered) -> Findings:
    text, trained = rendered.text, {id(answer.turn) for answer in rendered.answers}
    is_written = _LooseSearch(text)
    for turn in rendered.turns:
        said = _THINK_TAGS.split(turn["content"])[-1] if turn["role"] == "assistant" else turn["content"]
        if id(turn) not in trained and not is_written(said):
            yield "turn_dropped", f"loses a turn of the {turn['role']}: {quoted(said)}"
    for name in (str(tool["function"].get("name", "")) for tool in row.tools or () if type(tool["function"]) is dict):
        if not is_written(name):
            yield "turn_dropped", f"loses the tool {excerpt(name, 40)}"
    for answer in rendered.answers:
        turn, last = answer.turn, answer.end == len(text)
        *thoughts, said = _THINK_TAGS.split(turn["content"])
        thoughts += [turn[key] for key in REASONING_KEYS if isinstance(turn.get(key), str)]
        names = [call["function"]["name"] for call in turn.get("tool_calls", ())]
        is_there = _LooseSearch(
            text[answer.start if answer.as_served else max(0, answer.start - _OPENING_CHARACTERS) : answer.end]
        )
        for part in (part for part in (*thoughts * last, said, *names) if not is_there(part)):
            yield "answer_altered", f"loses {quoted(part.strip())}"
        if answer is not rendered.answers[-1] and not answer.as_served:
            yield "earlier_turn", "opens an earlier answer differently from a server"
        elif not last and not all(map(is_there, thoughts)):
            yield "earlier_turn", "loses the reasoning of an earlier answer"


class _LooseSearch:
    """Tests whether a text contains a part, allowing for changed white space and for JSON-escaped tool results."""

    def __init__(self, text: str) -> None:
        self._text, self._bare = text, ""

    def __call__(self, part: str) -> bool:
        if part.strip() in self._text:
            return True
        self._bare = self._bare or "".join(self._text.split())
        forms = (part, *(json.dumps(part, ensure_ascii=only)[1:-1] for only in (False, True)))
        return any(all("".join(piece.split()) in self._bare for piece in _split_at_switches(form)) for form in forms)


def _split_at_switches(text: str) -> list[str]:
    return _SWITCHES.sub("\0", text).split("\0")
