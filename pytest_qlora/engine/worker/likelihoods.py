"""Likelihoods of given answers, and the divergence from the base."""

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

Script = tuple[list[int], list[int]]
"""The tokens of a prompt, and of the answer that is forced after it."""

_POSITIONS = 2048
"""The most positions that a batch keeps logits for. Each is as wide as the vocabulary."""
_WATCHED = 1024
"""KL is taken over the base's likeliest tokens and the rest as one, so that only one model is loaded at a time."""


def _log_probabilities(engine: Engine, scripts: Sequence[Script], batch_size: int) -> Iterator[tuple[int, Any]]:
    """Each script's index, and the distribution before each token of its answer."""
    order = sorted(range(len(scripts)), key=lambda at: (-len(scripts[at][1]), -len(scripts[at][0]), at))
    longest = max((len(prompt) + len(answer) for prompt, answer in scripts), default=1)
    start, batch_size = 0, int(min(batch_size, engine.rows_that_fit(longest)))
    while start < len(order):
        progress.report(start, len(order))
        keep = len(scripts[order[start]][1])
        batch = order[start : start + max(1, min(batch_size, _POSITIONS // keep))]
        try:
            logits = list(engine.answer_logits([scripts[at][0] for at in batch], [scripts[at][1] for at in batch]))
        except torch.OutOfMemoryError:
            if len(batch) == 1:
                raise BadInput(f"out of memory on one row of {sum(map(len, scripts[batch[0]])):,} tokens") from None
            batch_size = len(batch) // 2
            continue
        for at, row in zip(batch, logits, strict=True):
            yield at, row.log_softmax(dim=-1)
        start += len(batch)


def _last_answer(engine: Engine, row: Row) -> Script:
    """Tokenized as in training, up to and including its end token."""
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


def _choices(engine: Engine, row: Row, choices: list[str]) -> list[Script]:
    """Without their end tokens, except where a choice begins another: "1" could never lose to "10"."""
    turns = ([*row.context, {"role": "assistant", "content": choice}] for choice in choices)
    whole = [_last_answer(engine, row.model_copy(update={"messages": messages})) for messages in turns]
    bare = [answer[:-1] if answer[-1] in engine.stop_tokens else answer for _, answer in whole]
    nested = not all(bare) or any(a != b and b[: len(a)] == a for a in bare for b in bare)
    return whole if nested else [(prompt, answer) for (prompt, _), answer in zip(whole, bare, strict=True)]


def likelihoods(job: ForcedJob) -> ForcedRows:
    engine, rows = engine_for(job.model, job.adapter), job.rows.read()
    if job.choices:
        by_row = [_choices(engine, row, choices) for row, choices in zip(rows, job.choices, strict=True)]
    else:
        by_row = [[_last_answer(engine, row)] for row in rows]
    scripts = [script for of_row in by_row for script in of_row]
    found = {}
    for at, logs in _log_probabilities(engine, scripts, job.batch_size):
        answer = torch.tensor(scripts[at][1], device=logs.device)
        found[at] = Forced(nats=float(logs.gather(1, answer[:, None]).sum()), tokens=len(answer))
    in_order = (found[at] for at in range(len(scripts)))
    return ForcedRows(rows=[[next(in_order) for _ in of_row] for of_row in by_row])


def _coarse(logs: Any, watched: Any) -> Any:
    """The log-probabilities of the watched tokens, then of all the others together."""
    watched = watched.to(logs.device).long()
    rest = logs.scatter(1, watched, -torch.inf).logsumexp(dim=1, keepdim=True)
    return torch.cat([logs.gather(1, watched), rest], dim=1).cpu()


def divergences(job: DivergenceJob) -> ForcedRows:
    rows = job.rows.read()

    def follow(model: ModelSpec, adapter: Pinned | None) -> Iterator[tuple[int, Any]]:
        engine = engine_for(model, adapter)
        scripts = [(encode_prompt(row, engine.tokenizer), given) for row, given in zip(rows, job.answers, strict=True)]
        yield from _log_probabilities(engine, scripts, job.batch_size)

    bases, found = {}, {}
    for at, logs in follow(job.base, None):
        watched = logs.topk(min(_WATCHED, logs.shape[1] - 1), dim=1).indices.int().cpu()
        bases[at] = watched, _coarse(logs, watched)
    for at, logs in follow(job.model, job.adapter):
        watched, base = bases.pop(at)
        terms = torch.where(base.exp() == 0, 0, base.exp() * (base - _coarse(logs, watched)))
        found[at] = Forced(nats=float(terms.sum().clamp(min=0)), tokens=len(watched))
    return ForcedRows(rows=[[found[at]] for at in range(len(rows))])
