"""The one engine of a worker. Base, candidate, controls and ranks take turns on a single load."""

import gc
from dataclasses import dataclass

import torch

from pytest_qlora.core.jobs.job import ModelSpec, Pinned
from pytest_qlora.worker.engine import Engine


@dataclass
class _Loaded:
    engine: Engine
    model: ModelSpec
    adapter: Pinned | None


_loaded: list[_Loaded] = []


def engine_for(model: ModelSpec, adapter: Pinned | None) -> Engine:
    """Valid until the next call."""
    engine = _reused(model, adapter)
    if engine is None:
        gc.collect()  # The last model, before this one needs its memory.
        torch.cuda.empty_cache()
        engine = Engine(model, adapter.path if adapter else None, fast=True)
    _loaded.append(_Loaded(engine, model, adapter))
    return engine


def _reused(model: ModelSpec, adapter: Pinned | None) -> Engine | None:
    last = _loaded.pop() if _loaded else None
    if last is None or last.model != model:
        return None
    if last.adapter == adapter or last.engine.switch(adapter.path if adapter else None):
        return last.engine
    return None
