"""Running base or adapter over a cohort's rows, or handing it to a user's probe."""

import json
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import TypeVar

import torch

from pytest_qlora.core.errors import BadInput
from pytest_qlora.core.usercode import load_function
from pytest_qlora.data.encoding import encode_prompt
from pytest_qlora.engine.evidence import CompleteJob, Completions, Generation, Probed, ProbeJob
from pytest_qlora.engine.worker.budget import Budget
from pytest_qlora.engine.worker.engine import Engine, Extension
from pytest_qlora.engine.worker.shared import engine_for
from pytest_qlora.engine.worker.steering import Steer, spelt_out, start_of
from pytest_qlora.lab.worker import progress

T = TypeVar("T")


def complete(job: CompleteJob) -> Completions:
    engine = engine_for(job.model, job.adapter)
    rows = job.rows.read()
    prompts = [encode_prompt(row, engine.tokenizer) for row in rows]
    if empty := [row.line for row, prompt in zip(rows, prompts, strict=True) if not prompt]:
        raise BadInput(f"the row on line {empty[0]} has an empty prompt")
    everything = range(len(rows))
    shown = min(job.shown, len(rows))
    done, total = 0, (shown if job.base else len(rows)) + len(rows) * job.likelihood
    generations: dict[int, Generation] = {}
    batches: list[list[int]] = []
    budget = Budget(job, engine.markup, engine.positions, rows, prompts)
    longest = max(map(len, prompts), default=0) + budget.first
    for row, prompt in zip(rows, prompts, strict=True):
        engine.refuse_past_positions(row.line, len(prompt) + 1)

    def in_batches(
        inputs: Mapping[int, list[int]], new_tokens: int, work: Callable[[list[int]], list[T]]
    ) -> Iterator[dict[int, T]]:
        """Longest first, so that a batch which is too large for the memory is met at once, and halved."""
        nonlocal done, longest
        pending = sorted(inputs, key=lambda index: (-len(inputs[index]), index))
        longest = max(longest, max(map(len, inputs.values()), default=0) + new_tokens)
        size = int(min(job.batch_size, engine.rows_that_fit(longest)))
        while batch := pending[:size]:
            progress.report(done, total)
            try:
                results = work(batch)
            except torch.OutOfMemoryError:
                if len(batch) == 1:
                    raise BadInput(f"out of memory on the row on line {rows[batch[0]].line}, even alone") from None
                size = (len(batch) + 1) // 2
                continue
            yield dict(zip(batch, results, strict=True))
            done, pending = done + len(batch), pending[len(batch) :]

    def extend(so_far: Mapping[int, list[int]], new_tokens: int) -> None:
        inputs = {index: prompts[index] + tokens for index, tokens in so_far.items()}

        def work(batch: list[int]) -> list[Extension]:
            bend = Steer(job.steering, batch, engine, prompts[batch[0]]) if job.steering else None
            return engine.extend([inputs[index] for index in batch], new_tokens, bend)

        read = budget.read if job.steering else budget.trimmed
        for batch in in_batches(inputs, new_tokens, work):
            batches.append(list(batch))
            for index, (tokens, finite) in batch.items():
                reply = read(index, so_far[index] + tokens, finite=finite)
                generations[index] = spelt_out(job.steering, engine, index, reply) if job.steering else reply

    def generate(indices: Iterable[int]) -> None:
        nonlocal total
        if job.steering:  # A fault shows within the answer's room, so a control takes one pass.
            return extend({index: start_of(job.steering, engine, prompts[index]) for index in indices}, budget.first)
        extend({index: [] for index in indices}, budget.first)
        while pending := {index: reply for index, reply in generations.items() if budget.wants_more(index, reply)}:
            total += len(pending)
            extend({index: reply.tokens for index, reply in pending.items()}, budget.next_step(pending))

    def likelihoods(of: dict[int, Generation]) -> list[float]:
        def work(batch: list[int]) -> list[float]:
            return engine.log_likelihoods([prompts[i] for i in batch], [of[i].tokens for i in batch])

        scored = in_batches(dict(enumerate(prompts)), budget.first, work)
        found = {index: value for batch in scored for index, value in batch.items()}
        return [found[index] for index in everything]

    if job.base and job.base.log_likelihoods:
        measured = likelihoods(job.base.generations)
        generate(_largest_losses(job.base.log_likelihoods, measured)[:shown])
    else:
        generate(everything)
        measured = likelihoods(generations) if job.likelihood else []
    return Completions(
        generations=generations,
        batches=batches,
        stop_tokens=engine.stop_tokens,
        path=engine.path_for(longest),
        log_likelihoods=measured or None,
    )


def _largest_losses(base: Sequence[float], adapter: Sequence[float]) -> list[int]:
    return list((torch.tensor(adapter).exp() - torch.tensor(base).exp()).argsort(stable=True).tolist())


def probe(job: ProbeJob) -> Probed:
    engine = Engine(job.model, job.adapter.path)
    value = load_function(job.function.reference, job.function.root)(engine.model, engine.tokenizer, **job.arguments)
    try:
        return Probed(value=json.loads(json.dumps(value, allow_nan=False)))
    except (TypeError, ValueError) as error:
        raise BadInput(f"{job.function.reference} must return finite JSON data: {error}") from None
