"""The one engine of a worker. Base, candidate, controls and ranks take turns on a single load."""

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

    def turn_to(self, adapter: Pinned | None) -> bool:
        """Base and candidate alternate in every round, so the adapter stays on where it can."""
        if adapter == self.attached:
            if adapter:
                self.engine.take_up()
            return True
        if adapter is None and self.engine.set_aside():
            return True
        self.attached = adapter
        return self.engine.switch(adapter.path if adapter else None)


_loaded: list[_Loaded] = []


def engine_for(model: ModelSpec, adapter: Pinned | None, *, fast: bool = True) -> Engine:
    """Valid until the next call. All the engines of one process are `fast`, or none."""
    last = _loaded.pop() if _loaded else None
    if not (last and last.model == model and last.turn_to(adapter)):
        last = None
        unload()
        last = _Loaded(Engine(model, adapter.path if adapter else None, fast=fast), model, adapter)
    _loaded.append(last)
    return last.engine


def take_base(model: ModelSpec) -> Any:
    """A base that the caller may change: the engine's if that is the same, and else a new one."""
    base = _loaded[0].engine.surrender() if _loaded and _loaded[0].model == model else None
    unload()
    return load_base(model) if base is None else base


def unload() -> None:
    """Before another model needs the memory."""
    _loaded.clear()
    gc.collect()
    torch.cuda.empty_cache()
