"""The likelihood of given answers, and a model's KL divergence from the base."""

from collections.abc import Iterator, Sequence
from typing import Any

import torch

from pytest_qlora.core.errors import BadInput
from pytest_qlora.core.integrity import Pinned
from pytest_qlora.core.rows import Row
from pytest_qlora.data.encoding import IGNORED, encode_prompt, encode_row
from pytest_qlora.engine.evidence import DivergenceJob, Forced, ForcedJob, ForcedRows
from pytest_qlora.engine.worker.engine import Engine
from pytest_qlora.engine.worker.shared import engine_for
from pytest_qlora.lab.jobs import ModelSpec
from pytest_qlora.lab.worker import progress

PromptAndAnswer = tuple[list[int], list[int]]
"""The tokens of a prompt, and the tokens of the answer that is scored after it."""

_MOST_POSITIONS = 2048
"""The most positions that a batch keeps logits for. Each has one logit for every token of the vocabulary."""
_TOP_TOKENS = 1024
"""KL is computed over this many of the base's likeliest tokens, with all other tokens counted as one.

That is little enough to store, so only one model has to be loaded at a time.
"""


def likelihoods(job: ForcedJob) -> ForcedRows:
    engine, rows = engine_for(job.model, job.adapter), job.rows.read()
    if job.choices:
        by_row = [_choices(engine, row, choices) for row, choices in zip(rows, job.choices, strict=True)]
    else:
        by_row = [[_last_answer(engine, row)] for row in rows]
    pairs = [pair for of_row in by_row for pair in of_row]
    found = {}
    for at, logs in _log_probabilities(engine, pairs, job.batch_size):
        answer = torch.tensor(pairs[at][1], device=logs.device)
        found[at] = Forced(nats=float(logs.gather(1, answer[:, None]).sum()), tokens=len(answer))
    in_order = (found[at] for at in range(len(pairs)))
    return ForcedRows(rows=[[next(in_order) for _ in of_row] for of_row in by_row])


def divergences(job: DivergenceJob) -> ForcedRows:
    rows = job.rows.read()

    def follow(model: ModelSpec, adapter: Pinned | None) -> Iterator[tuple[int, Any]]:
        engine = engine_for(model, adapter)
        pairs = [(encode_prompt(row, engine.tokenizer), given) for row, given in zip(rows, job.answers, strict=True)]
        yield from _log_probabilities(engine, pairs, job.batch_size)

    bases, found = {}, {}
    for at, logs in follow(job.base, None):
        top = logs.topk(min(_TOP_TOKENS, logs.shape[1] - 1), dim=1).indices.int().cpu()
        bases[at] = top, _top_and_rest(logs, top)
    for at, logs in follow(job.model, job.adapter):
        top, base = bases.pop(at)
        terms = torch.where(base.exp() == 0, 0, base.exp() * (base - _top_and_rest(logs, top)))
        found[at] = Forced(nats=float(terms.sum().clamp(min=0)), tokens=len(top))
    return ForcedRows(rows=[[found[at]] for at in range(len(rows))])


def _log_probabilities(engine: Engine, pairs: Sequence[PromptAndAnswer], batch_size: int) -> Iterator[tuple[int, Any]]:
    """Yield each pair's index, and the log-probabilities that predict each token of its answer."""
    order = sorted(range(len(pairs)), key=lambda at: (-len(pairs[at][1]), -len(pairs[at][0]), at))
    longest = max((len(prompt) + len(answer) for prompt, answer in pairs), default=1)
    start, batch_size = 0, int(min(batch_size, engine.rows_that_fit(longest)))
    while start < len(order):
        progress.report(start, len(order))
        keep = len(pairs[order[start]][1])
        batch = order[start : start + max(1, min(batch_size, _MOST_POSITIONS // keep))]
        try:
            logits = list(engine.answer_logits([pairs[at][0] for at in batch], [pairs[at][1] for at in batch]))
        except torch.OutOfMemoryError:
            if len(batch) == 1:
                raise BadInput(f"out of memory on one row of {sum(map(len, pairs[batch[0]])):,} tokens") from None
            batch_size = len(batch) // 2
            continue
        for at, row in zip(batch, logits, strict=True):
            yield at, row.log_softmax(dim=-1)
        start += len(batch)


def _last_answer(engine: Engine, row: Row) -> PromptAndAnswer:
    """Split a row, tokenized as in training, into its prompt and its last answer. The answer includes its end token."""
    encoded = encode_row(row, engine.tokenizer)
    ids, supervised = (
        encoded["input_ids"],
        [at for at, label in enumerate(encoded["labels"]) if at and label != IGNORED],
    )
    if not supervised:
        raise BadInput(f"the row on line {row.line} has no answer that follows a prompt")
    start = end = supervised.pop()
    while supervised and supervised.pop() == start - 1:
        start -= 1
    end = next((at for at in range(end, start - 1, -1) if ids[at] in engine.stop_tokens), end)
    return ids[:start], ids[start : end + 1]


def _choices(engine: Engine, row: Row, choices: list[str]) -> list[PromptAndAnswer]:
    """Return the prompt and the answer for each choice, without its end token.

    The end tokens stay if one choice is a prefix of another, since otherwise "1" could never lose to "10".
    """
    turns = ([*row.context, {"role": "assistant", "content": choice}] for choice in choices)
    whole = [_last_answer(engine, row.model_copy(update={"messages": messages})) for messages in turns]
    bare = [answer[:-1] if answer[-1] in engine.stop_tokens else answer for _, answer in whole]
    nested = not all(bare) or any(a != b and b[: len(a)] == a for a in bare for b in bare)
    return whole if nested else [(prompt, answer) for (prompt, _), answer in zip(whole, bare, strict=True)]


def _top_and_rest(logs: Any, top: Any) -> Any:
    """Return the log-probabilities of the `top` tokens, followed by that of all other tokens together."""
    top = top.to(logs.device).long()
    rest = logs.scatter(1, top, -torch.inf).logsumexp(dim=1, keepdim=True)
    return torch.cat([logs.gather(1, top), rest], dim=1).cpu()
