"""Running the base or an adapter over a cohort's rows, and calling a user's probe with the model."""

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
from pytest_qlora.engine.worker.steering import Steer, forced_start, with_planted_words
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
        engine.require_positions(row.line, len(prompt) + 1)

    def in_batches(
        inputs: Mapping[int, list[int]], new_tokens: int, work: Callable[[list[int]], list[T]]
    ) -> Iterator[dict[int, T]]:
        """Yield the results of `work` for each batch, by row index. A batch that runs out of memory is halved.

        The longest rows go first, so that a batch size that is too large shows at once.
        """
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
                    raise BadInput(
                        f"out of memory on the row on line {rows[batch[0]].line}, even in a batch of one"
                    ) from None
                size = (len(batch) + 1) // 2
                continue
            yield dict(zip(batch, results, strict=True))
            done, pending = done + len(batch), pending[len(batch) :]

    def extend(so_far: Mapping[int, list[int]], new_tokens: int) -> None:
        inputs = {index: prompts[index] + tokens for index, tokens in so_far.items()}

        def work(batch: list[int]) -> list[Extension]:
            steer = Steer(job.steering, batch, engine, prompts[batch[0]]) if job.steering else None
            return engine.extend([inputs[index] for index in batch], new_tokens, steer)

        read = budget.read if job.steering else budget.trimmed
        for batch in in_batches(inputs, new_tokens, work):
            batches.append(list(batch))
            for index, (tokens, finite) in batch.items():
                reply = read(index, so_far[index] + tokens, finite=finite)
                generations[index] = with_planted_words(job.steering, engine, index, reply) if job.steering else reply

    def generate(indices: Iterable[int]) -> None:
        nonlocal total
        if job.steering:  # A planted fault shows within the first pass, so a control's reply is never continued.
            return extend(
                {index: forced_start(job.steering, engine, prompts[index]) for index in indices}, budget.first
            )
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


def probe(job: ProbeJob) -> Probed:
    engine = Engine(job.model, job.adapter.path)
    value = load_function(job.function.reference, job.function.root)(engine.model, engine.tokenizer, **job.arguments)
    try:
        return Probed(value=json.loads(json.dumps(value, allow_nan=False)))
    except (TypeError, ValueError) as error:
        raise BadInput(f"{job.function.reference} must return finite JSON data: {error}") from None


def _largest_losses(base: Sequence[float], adapter: Sequence[float]) -> list[int]:
    """Order the row indices by how much the adapter lowers the probability per token, largest drop first."""
    return list((torch.tensor(adapter).exp() - torch.tensor(base).exp()).argsort(stable=True).tolist())
