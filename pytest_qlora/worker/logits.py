"""The logits of several models at the same positions of the same tokens."""

from collections.abc import Iterator, Sequence
from typing import Any

import torch
from peft.tuners.lora import LoraLayer
from peft.tuners.tuners_utils import BaseTunerLayer

from pytest_qlora.core.errors import BadInput
from pytest_qlora.core.jobs.merge import Grid, Logits, LogitsJob, Reference, ReferenceJob, Script
from pytest_qlora.data.adapter_files import CONFIG
from pytest_qlora.data.encoding import encode_prompt
from pytest_qlora.worker import progress
from pytest_qlora.worker.attach import attach_adapter, grow_vocabulary, saved_vocabulary
from pytest_qlora.worker.engine import Engine
from pytest_qlora.worker.load import load_tokenizer

_BATCH = 8
_WATCHED = 32
"""Tokens per position: those that base or tuned model rank highest. The long tail would only add noise."""

Rows = Sequence[Sequence[int]]


def reference(job: ReferenceJob) -> Reference:
    engine, tokenizer = Engine(job.model, None), load_tokenizer(job.model, job.adapter.path)
    prompts = [encode_prompt(row, tokenizer) for row in job.rows.read()]
    grow_vocabulary(engine.model, saved_vocabulary(engine.model, job.adapter.path))
    base = list(_answer_logits(engine, prompts, job.answers))  # Before attaching, which can change the base's weights.
    engine.model = attach_adapter(engine.model, job.adapter.path)
    tuned = list(_answer_logits(engine, prompts, job.answers))
    watched = job.watched or [
        torch.maximum(before.log_softmax(-1), after.log_softmax(-1)).topk(min(_WATCHED, len(after))).indices.tolist()
        for before, after in zip(base, tuned, strict=True)
    ]
    rebatched = None if job.watched else _grid(_answer_logits(engine, prompts, job.answers, _BATCH // 2 - 1), watched)
    for module in engine.model.modules():
        if isinstance(module, LoraLayer):
            module.scale_layer(2)
    return Reference(
        script=Script(prompts=prompts, answers=job.answers, watched=watched),
        base=_grid(iter(base), watched),
        tuned=_grid(iter(tuned), watched),
        doubled=_grid(_answer_logits(engine, prompts, job.answers), watched),
        rebatched=rebatched,
    )


def logits(job: LogitsJob) -> Logits:
    script = job.script
    try:
        engine = Engine(job.model, None)
    except ImportError as error:  # AWQ and GPTQ need their own packages.
        raise BadInput(f"transformers cannot load this folder here: {error}") from error
    except BadInput as error:
        if (job.model.folder.path / CONFIG).is_file():
            raise BadInput("the folder also holds an adapter's files, which spoil its loading; remove them") from error
        raise
    grow_vocabulary(engine.model, 1 + max(max(ids) for ids in (*script.prompts, *script.answers, *script.watched)))
    own = [encode_prompt(row, engine.tokenizer) for row in job.rows.read()]
    return Logits(
        values=_grid(_answer_logits(engine, script.prompts, script.answers), script.watched),
        retokenized_rows=sum(mine != judged for mine, judged in zip(own, script.prompts, strict=True)),
        adapter_applied=any(isinstance(module, BaseTunerLayer) for module in engine.model.modules()),
    )


def _answer_logits(engine: Engine, prompts: Rows, answers: Rows, batch_size: int = _BATCH) -> Iterator[Any]:
    """One vector for each token of each answer."""
    for start in range(0, len(prompts), batch_size):
        progress.report(start, len(prompts))
        for row in engine.answer_logits(prompts[start : start + batch_size], answers[start : start + batch_size]):
            yield from row.cpu()


def _grid(positions: Iterator[Any], watched: Rows) -> Grid:
    picked = [vector[list(tokens)] for vector, tokens in zip(positions, watched, strict=True)]
    return [(values - values.mean()).tolist() for values in picked]
