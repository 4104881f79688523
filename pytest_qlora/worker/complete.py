"""Running base or adapter over a cohort's rows, or handing it to a user's probe."""

import json
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import TypeVar

import torch

from pytest_qlora.core.errors import BadInput
from pytest_qlora.core.evidence.cohorts import Completions, Generation
from pytest_qlora.core.jobs.completions import CompleteJob, Probed, ProbeJob
from pytest_qlora.core.usercode import load_function
from pytest_qlora.data.encoding import encode_prompt
from pytest_qlora.worker import progress
from pytest_qlora.worker.engine import Engine
from pytest_qlora.worker.shared_engine import engine_for
from pytest_qlora.worker.steering import Steer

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
    longest = max(map(len, prompts), default=0) + job.max_new_tokens
    batch_size = int(min(job.batch_size, engine.rows_that_fit(longest)))

    def in_batches(indices: Iterable[int], work: Callable[[list[int]], list[T]]) -> Iterator[dict[int, T]]:
        """Longest first, so that a batch which is too large for the memory is met at once, and halved."""
        nonlocal done
        pending, size = sorted(indices, key=lambda index: (-len(prompts[index]), index)), batch_size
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

    def answer(batch: list[int]) -> list[Generation]:
        bend = Steer(job.steering, batch, engine.tokenizer, engine.stop_tokens) if job.steering else None
        return engine.generate([prompts[index] for index in batch], job.max_new_tokens, bend)

    def generate(indices: Iterable[int]) -> None:
        for batch in in_batches(indices, answer):
            generations.update(batch)
            batches.append(list(batch))

    def likelihoods(of: dict[int, Generation]) -> list[float]:
        def work(batch: list[int]) -> list[float]:
            return engine.log_likelihoods([prompts[i] for i in batch], [of[i].tokens for i in batch])

        found = {index: value for batch in in_batches(everything, work) for index, value in batch.items()}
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
