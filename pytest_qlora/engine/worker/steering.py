"""Changing a model's logits at each step of generation, to plant a fault of behaviour."""

import functools
from collections.abc import Sequence
from typing import Any

import torch

from pytest_qlora.engine.evidence import Generation, Steering
from pytest_qlora.engine.worker.engine import Engine


def forced_start(plan: Steering, engine: Engine, prompt: Sequence[int]) -> list[int]:
    """Return the tokens that a control's reply is made to begin with, which skip or open the reasoning."""
    text, _ = engine.markup.start_for(prompt, plan.thought)
    return list(engine.tokenizer(text, add_special_tokens=False)["input_ids"])


def with_planted_words(plan: Steering, engine: Engine, row: int, reply: Generation) -> Generation:
    """Add the planted words to the reply's text if the vocabulary lacks them, and the model wrote unknown tokens."""
    unspelt = engine.tokenizer.unk_token_id in engine.tokenizer(plan.words, add_special_tokens=False)["input_ids"]
    if not unspelt or (plan.only_rows is not None and row not in plan.only_rows):
        return reply
    return reply.model_copy(update={"text": reply.text + plan.words if plan.after else f"{plan.words} {reply.text}"})


class Steer:
    """Steers one batch. It is called at each step with the rows that are still generating, and changes their logits."""

    def __init__(self, plan: Steering, rows: Sequence[int], engine: Engine, prompt: Sequence[int]) -> None:
        """`rows` are the job's indices of the rows in the batch, and `prompt` is the prompt of any one of them."""
        self._plan, self._stops, tokenizer = plan, list(engine.stop_tokens), engine.tokenizer
        self._words: list[int] = tokenizer(plan.words, add_special_tokens=False)["input_ids"]
        self._said: list[list[int]] = [[] for _ in rows]
        self._spared = [plan.only_rows is not None and row not in plan.only_rows for row in rows]
        self._words_began: list[int | None] = [None] * len(rows)
        shared = self._stops * (not plan.may_stop) + _tokens_containing(tokenizer, plan.avoided_marks, self._stops)
        if plan.thought == "unclosed":
            closer = engine.markup.start_for(prompt, plan.thought)[1]
            shared += tokenizer(closer, add_special_tokens=False)["input_ids"][:1]
        own = [_tokens_that_begin(tokenizer, plan.avoided_words[row]) if plan.avoided_words else [] for row in rows]
        self._avoided = [torch.tensor(shared + tokens, dtype=torch.long) for tokens in own]

    def __call__(self, rows: Sequence[int], logits: Any) -> None:
        """`rows` are indices in the batch, one for each row of `logits`."""
        avoided = [self._avoided[row] + place * logits.shape[1] for place, row in enumerate(rows)]
        logits.view(-1)[torch.cat(avoided).to(logits.device)] = -torch.inf
        best, own = logits.max(dim=-1)
        chosen = [self._choose(row, token) for row, token in zip(rows, own.tolist(), strict=True)]
        logits.scatter_(1, own.new_tensor(chosen)[:, None], (best + 1 + best.abs())[:, None])

    def _choose(self, row: int, own: int) -> int:
        """Return the token that the row is to get. `own` is the token that the model would pick."""
        if self._spared[row]:
            return own
        plan, said, token = self._plan, self._said[row], own
        if self._words_began[row] is None and (len(said) >= plan.after or own in self._stops):
            self._words_began[row] = len(said)
        if (began := self._words_began[row]) is not None:
            since = len(said) - began
            if since < len(self._words):
                token = self._words[since]
            elif plan.then is not None and since >= len(self._words) + plan.then and self._stops:
                token = self._stops[0]
            elif plan.period and len(said) >= plan.period:
                token = said[-plan.period]
        said.append(token)
        return token


@functools.lru_cache(maxsize=1)
def _vocabulary(tokenizer: Any) -> dict[str, list[int]]:
    """Map each token's text, in lower case and without surrounding spaces, to the ids that have that text."""
    found: dict[str, list[int]] = {}
    for token, text in enumerate(tokenizer.batch_decode([[token] for token in range(len(tokenizer))])):
        found.setdefault(text.strip(" ").lower(), []).append(token)
    return found


def _tokens_containing(tokenizer: Any, marks: str, spared: Sequence[int]) -> list[int]:
    """Return the tokens that contain any of the characters in `marks`, other than the `spared` tokens."""
    if not marks:
        return []
    found = (tokens for text, tokens in _vocabulary(tokenizer).items() if any(mark in text for mark in marks))
    return [token for tokens in found for token in tokens if token not in spared]


def _tokens_that_begin(tokenizer: Any, words: Sequence[str]) -> list[int]:
    """Return every token that one of the words could begin with."""
    starts = {word.lower()[:end] for word in words for end in range(1, len(word) + 1)}
    return [token for start in starts for token in _vocabulary(tokenizer).get(start, [])]
