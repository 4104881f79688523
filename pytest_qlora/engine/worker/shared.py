"""The engine that a worker's jobs share, so that the base is loaded once for all the adapters that are scored."""

import gc
from dataclasses import dataclass
from typing import Any

import torch

from pytest_qlora.core.integrity import Pinned
from pytest_qlora.engine.worker.engine import Engine
from pytest_qlora.lab.jobs import ModelSpec
from pytest_qlora.lab.worker.load import load_base


@dataclass
class _Loaded:
    engine: Engine
    model: ModelSpec
    attached: Pinned | None

    def use_adapter(self, adapter: Pinned | None) -> bool:
        """Make the engine use this adapter, or none. Return False if the base has to be loaded again for that.

        The base and the candidate alternate in every round, so the adapter stays attached where it can.
        """
        if adapter == self.attached:
            if adapter:
                self.engine.resume_adapter()
            return True
        if adapter is None and self.engine.suspend_adapter():
            return True
        self.attached = adapter
        return self.engine.switch(adapter.path if adapter else None)


_loaded: list[_Loaded] = []


def engine_for(model: ModelSpec, adapter: Pinned | None, *, fast: bool = True) -> Engine:
    """Return an engine for this base and adapter. It is valid until the next call.

    All calls in one process must pass the same `fast`.
    """
    last = _loaded.pop() if _loaded else None
    if not (last and last.model == model and last.use_adapter(adapter)):
        last = None
        unload()
        last = _Loaded(Engine(model, adapter.path if adapter else None, fast=fast), model, adapter)
    _loaded.append(last)
    return last.engine


def take_base(model: ModelSpec) -> Any:
    """Return a base that the caller may change. Take the engine's if it is the same model, or else load one."""
    base = _loaded[0].engine.release_base() if _loaded and _loaded[0].model == model else None
    unload()
    return load_base(model) if base is None else base


def unload() -> None:
    """Drop the shared engine, to free its memory for another model."""
    _loaded.clear()
    gc.collect()
    torch.cuda.empty_cache()
