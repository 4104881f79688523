"""Take the logits of several models at the same positions of the same tokens."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from peft.tuners.lora import LoraLayer

from pytest_qlora.core.errors import BadInput
from pytest_qlora.data.adapter_files import CONFIG
from pytest_qlora.data.encoding import encode_prompt
from pytest_qlora.engine.worker.engine import Engine
from pytest_qlora.engine.worker.shared import engine_for, unload
from pytest_qlora.lab.jobs import ModelSpec
from pytest_qlora.lab.worker import progress
from pytest_qlora.lab.worker.attach import grow_vocabulary, saved_vocabulary
from pytest_qlora.lab.worker.load import load_tokenizer
from pytest_qlora.subjects.merge.evidence import Grid, Logits, LogitsJob, Reference, ReferenceJob, Script

_BATCH = 8
_WATCHED = 32
"""How many tokens are compared at each position.

They are the ones that the base or the tuned model ranks highest. The long tail would only add noise.
"""

Rows = Sequence[Sequence[int]]


def reference(job: ReferenceJob) -> Reference:
    """Take the logits that a merged model is compared with."""
    tokenizer = load_tokenizer(job.model, job.adapter.path)
    prompts = [encode_prompt(row, tokenizer) for row in job.rows.read()]
    engine = _engine_without_adapter(job.model, lambda model: saved_vocabulary(model, job.adapter.path))
    base = list(_answer_logits(engine, prompts, job.answers))
    del engine
    engine = engine_for(job.model, job.adapter)
    tuned = list(_answer_logits(engine, prompts, job.answers))
    watched = job.watched or [
        torch.maximum(before.log_softmax(-1), after.log_softmax(-1)).topk(min(_WATCHED, len(after))).indices.tolist()
        for before, after in zip(base, tuned, strict=True)
    ]
    rebatched = None if job.watched else _grid(_answer_logits(engine, prompts, job.answers, _BATCH // 2 - 1), watched)
    layers = [module for module in engine.model.modules() if isinstance(module, LoraLayer)]
    for layer in layers:
        layer.scale_layer(2)
    doubled = _grid(_answer_logits(engine, prompts, job.answers), watched)
    for layer in layers:
        layer.unscale_layer(2)
    return Reference(
        script=Script(prompts=prompts, answers=job.answers, watched=watched),
        base=_grid(iter(base), watched),
        tuned=_grid(iter(tuned), watched),
        doubled=doubled,
        rebatched=rebatched,
    )


def logits(job: LogitsJob) -> Logits:
    """Take one model's logits on the script, and count the prompts that its tokenizer encodes differently."""
    script = job.script
    tokens = 1 + max(max(ids) for ids in (*script.prompts, *script.answers, *script.watched))
    try:
        engine = _engine_without_adapter(job.model, lambda _: tokens)
    except ImportError as error:  # AWQ and GPTQ need their own packages.
        raise BadInput(f"transformers cannot load this folder here: {error}") from error
    except BadInput as error:
        if (job.model.folder.path / CONFIG).is_file():
            raise BadInput("the folder also holds an adapter's files, which break its loading; remove them") from error
        raise
    own = [encode_prompt(row, engine.tokenizer) for row in job.rows.read()]
    return Logits(
        values=_grid(_answer_logits(engine, script.prompts, script.answers), script.watched),
        retokenized_rows=sum(mine != judged for mine, judged in zip(own, script.prompts, strict=True)),
        adapter_applied=engine.came_with_an_adapter,
    )


def _engine_without_adapter(model: ModelSpec, vocabulary: Callable[[Any], int]) -> Engine:
    """Load the model without an adapter, with at least `vocabulary(model)` tokens. A resized model is not shared."""
    engine = engine_for(model, None)
    if (size := vocabulary(engine.model)) > engine.model.get_input_embeddings().weight.shape[0]:
        del engine
        unload()
        engine = Engine(model, None)
        grow_vocabulary(engine.model, size)
    return engine


def _answer_logits(engine: Engine, prompts: Rows, answers: Rows, batch_size: int = _BATCH) -> Iterator[Any]:
    """Yield the logits at each token of each answer, using plain transformers and PEFT."""
    with engine.without_fast_path():
        for start in range(0, len(prompts), batch_size):
            progress.report(start, len(prompts))
            for row in engine.answer_logits(prompts[start : start + batch_size], answers[start : start + batch_size]):
                yield from row.cpu()


def _grid(positions: Iterator[Any], watched: Rows) -> Grid:
    picked = [vector[list(tokens)] for vector, tokens in zip(positions, watched, strict=True)]
    return [(values - values.mean()).tolist() for values in picked]
