"""Turning rows into token ids, in the same way for training and for generation."""

import functools
import re
from bisect import bisect
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import islice
from typing import Any, TypedDict

from pytest_qlora.core.rows import Message, Row
from pytest_qlora.data.templating import Rendered, answer_indices, probe_text, render, render_prompt, written_out

IGNORED = -100
"""The label of a token that takes no part in the loss."""
_ANSWER_CUE = "Assistant:"
_BATCH_ROWS, _BATCH_CHARACTERS = 1000, 2**20


class Encoded(TypedDict):
    input_ids: list[int]
    labels: list[int]


@dataclass(frozen=True)
class Tokenized:
    ids: list[int]
    answers: list[tuple[int, int]]
    """The start and end index of each answer in `ids`, its end token included."""
    rendered: Rendered | None = None
    """The text from the chat template, or None if no template was applied."""

    @property
    def labels(self) -> list[int]:
        labels = [IGNORED] * len(self.ids)
        for start, end in self.answers:
            labels[start:end] = self.ids[start:end]
        return labels


def encode_prompt(row: Row, tokenizer: Any) -> list[int]:
    """Return the prompt's tokens: everything that the model sees before the row's last answer."""
    if row.is_text:
        return [*_bos_prefix(tokenizer), *_tokens(row.prompt, tokenizer)]
    if not row.context:
        return []
    if tokenizer.chat_template:
        return _tokens(render_prompt(row, tokenizer), tokenizer)
    turns = written_out(row, "")
    return [*_untemplated(row, turns[:-1] if row.answered else turns, tokenizer).ids, *_answer_cue(row, tokenizer)]


def untemplated_prompt(row: Row) -> str:
    """Return the row's prompt as text, for a server that has no chat template to apply."""
    turns = written_out(row, "")
    return "".join(_turn_text(row, turn) for turn in (turns[:-1] if row.answered else turns)) + _ANSWER_CUE * (
        not row.plain
    )


def encode_row(row: Row, tokenizer: Any, *, answers_only: bool = True) -> Encoded:
    """Tokenize the whole conversation for training. Each answer is labelled up to and including its end token."""
    if row.is_text:
        tokenized = _plain_text(_bos_prefix(tokenizer), _tokens(row.prompt, tokenizer), tokenizer.eos_token_id)
    elif tokenizer.chat_template:
        rendered = render(row, tokenizer)
        ids = _tokens(rendered.text, tokenizer)
        tokenized = _with_answer_spans(
            rendered, ids, lambda end: _shared_length(ids, _tokens(rendered.text[:end], tokenizer))
        )
    else:
        tokenized = _untemplated(row, written_out(row, ""), tokenizer)
    return Encoded(input_ids=tokenized.ids, labels=tokenized.labels if answers_only else tokenized.ids)


class BatchEncoder:
    """Gives the same tokens as `encode_row` for many rows at once, at about the cost of tokenizing each row once."""

    def __init__(self, tokenizer: Any) -> None:
        self.tokenizer = tokenizer
        self._bos_prefix, self._eos = _bos_prefix(tokenizer), tokenizer.eos_token_id
        self._tokens = functools.lru_cache(maxsize=256)(lambda text: _tokens(text, tokenizer))
        probe = probe_text(tokenizer) if tokenizer.chat_template else ""
        self._markers = {
            token: at for token, at in tokenizer.get_added_vocab().items() if token.strip() and token in probe
        }
        self._marker = re.compile("|".join(map(re.escape, sorted(self._markers, key=len, reverse=True))) or "(?!)")

    def __call__(self, rows: Sequence[Row]) -> list[Tokenized]:
        tokenizer = self.tokenizer
        rendered = [render(row, tokenizer) if tokenizer.chat_template and not row.is_text else None for row in rows]
        texts = [r.text if r else row.prompt if row.is_text else "" for row, r in zip(rows, rendered, strict=True)]
        batch = tokenizer(texts, add_special_tokens=False, return_attention_mask=False, verbose=False)["input_ids"]
        return [
            _with_answer_spans(whole, ids, self._positions(whole.text, ids))
            if whole
            else _plain_text(self._bos_prefix, ids, self._eos)
            if row.is_text
            else _untemplated(row, written_out(row, ""), tokenizer, self._tokens)
            for row, whole, ids in zip(rows, rendered, batch, strict=True)
        ]

    def _positions(self, text: str, ids: list[int]) -> Callable[[int], int]:
        """Return a function that maps a character offset in `text` to the number of whole tokens before it."""
        found, tokens = list(self._marker.finditer(text)), set(self._markers.values())
        places = [index for index, token in enumerate(ids) if token in tokens]
        aligned = [self._markers[marker[0]] for marker in found] == [ids[index] for index in places]
        ends = [marker.end() for marker in found] * aligned

        def position(end: int) -> int:
            # No token spans a special token, so only the text from the last special token is tokenized again.
            if (last := bisect(ends, end) - 1) >= 0:
                index, tail = places[last], self._tokens(text[found[last].start() : end])
                if tail[0] == ids[index]:
                    return index + _shared_length(ids[index : index + len(tail)], tail)
            return _shared_length(ids, _tokens(text[:end], self.tokenizer))

        return position


def batches(rows: Iterable[Row]) -> Iterator[list[Row]]:
    """Split rows into batches that are limited both in rows and in characters."""
    stream = iter(rows)
    while True:
        batch, characters = [], 0
        for row in islice(stream, _BATCH_ROWS):
            batch.append(row)
            if (characters := characters + sum(len(turn["content"]) for turn in row.messages)) > _BATCH_CHARACTERS:
                break
        if not batch:
            return
        yield batch


def _turn_text(row: Row, turn: Message) -> str:
    return str(turn["content"]) if row.plain else f"{turn['role'].capitalize()}: {turn['content']}\n"


def _tokens(text: str, tokenizer: Any) -> list[int]:
    # A template writes any BOS itself; letting the tokenizer add one too would double it.
    return list(tokenizer(text, add_special_tokens=False, verbose=False)["input_ids"])


def _shared_length(first: list[int], second: list[int]) -> int:
    if first[: len(second)] == second:
        return len(second)
    pairs = enumerate(zip(first, second, strict=False))
    return next((index for index, (a, b) in pairs if a != b), min(len(first), len(second)))


def _with_answer_spans(rendered: Rendered, ids: list[int], position: Callable[[int], int]) -> Tokenized:
    """Convert the answers' character offsets into token indices."""
    spans = [
        (position(answer.start), len(ids) if answer.end == len(rendered.text) else position(answer.end))
        for answer in rendered.answers
    ]
    return Tokenized(ids, [(start, max(start, end)) for start, end in spans], rendered)


def _bos_prefix(tokenizer: Any) -> list[int]:
    """Return the BOS token in a list if the tokenizer adds one to plain text, and otherwise an empty list."""
    bos = tokenizer.bos_token_id
    return [bos] if bos is not None and tokenizer("a")["input_ids"][:1] == [bos] else []


def _plain_text(opening: list[int], ids: list[int], eos: int | None) -> Tokenized:
    """Frame plain text as TRL does: the tokenizer's own BOS in front, and an EOS unless the text ends in one."""
    ids = [*opening, *ids, *([] if eos is None or ids[-1:] == [eos] else [eos])]
    return Tokenized(ids, [(min(1, len(ids)), len(ids))])  # Nothing predicts the first token.


def _answer_cue(row: Row, tokenizer: Any) -> list[int]:
    return [] if row.plain else _tokens(_ANSWER_CUE, tokenizer)


def _untemplated(
    row: Row, messages: list[Message], tokenizer: Any, tokens: Callable[[str], list[int]] | None = None
) -> Tokenized:
    """Tokenize a conversation for a base that has no chat template."""
    # Each piece is tokenized separately, so that no token spans a prompt and its answer.
    tokens = tokens or functools.partial(_tokens, tokenizer=tokenizer)
    ids, answers, supervised = _bos_prefix(tokenizer), [], answer_indices(messages, first=0)
    for index, turn in enumerate(messages):
        if turn["role"] == "assistant":
            ids += [] if row.plain else tokens(_ANSWER_CUE)
            start = len(ids)
            ids += tokens(turn["content"] if row.plain else f" {turn['content']}")
            ids += [] if tokenizer.eos_token_id is None else [tokenizer.eos_token_id]
            answers += [(start, len(ids))] * (index in supervised)
        else:
            ids += tokens(_turn_text(row, turn))
    return Tokenized(ids, answers)
