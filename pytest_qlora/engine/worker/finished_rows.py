"""Making plain `generate` skip the rows of a batch that have finished."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from transformers import DynamicCache

_ROW_AXES = {"input_ids": 0, "attention_mask": 0, "token_type_ids": 0, "mm_token_type_ids": 0, "position_ids": -2}
"""For each input of the model that can be cut down to some rows, the axis that runs over the rows."""


class _FinishedRowHooks:
    """Hooks that pass only the unfinished rows to the model.

    `generate` still gets all rows, with zeros for the rest.
    """

    def __init__(self, stop_tokens: Sequence[int], device: Any) -> None:
        self._stops = torch.tensor(list(stop_tokens), dtype=torch.long, device=device)
        self._going: Any = None
        self._live: Any = None
        """The indices of the rows that are still in the cache. None means all rows."""

    def before(self, _: object, given: tuple[Any, ...], inputs: dict[str, Any]) -> tuple[Any, Any] | None:
        cache = next((value for value in inputs.values() if type(value) is DynamicCache), None)
        tensors = {name: value for name, value in inputs.items() if isinstance(value, torch.Tensor | dict)}
        if given or cache is None or "input_ids" not in tensors or tensors.keys() - _ROW_AXES:
            return None
        latest = inputs["input_ids"][:, -1]
        if self._going is None:  # The first call reads the prompts.
            self._going = torch.ones_like(latest, dtype=torch.bool)
            return None
        self._going &= ~torch.isin(latest, self._stops)
        live = torch.arange(len(latest), device=latest.device) if self._live is None else self._live
        if 0 < len(kept := self._going[live].nonzero()[:, 0]) <= len(live) * 7 // 8:
            cache.reorder_cache(kept)
            self._live = live[kept]
        if self._live is None:
            return None
        return given, inputs | {name: self._live_rows_of(value, _ROW_AXES[name]) for name, value in tensors.items()}

    def _live_rows_of(self, value: Any, axis: int) -> Any:
        if isinstance(value, dict):  # Some models take one mask for each kind of layer.
            return {name: self._live_rows_of(part, axis) for name, part in value.items()}
        return value if value is None or value.shape[axis] == 1 else value.index_select(axis, self._live)

    def after(self, _: object, __: object, output: Any) -> None:
        if self._live is not None:
            whole = output.logits.new_zeros(len(self._going), *output.logits.shape[1:])
            output.logits = whole.index_copy_(0, self._live, output.logits)


@contextmanager
def dropping_finished_rows(base: Any, stop_tokens: Sequence[int]) -> Iterator[None]:
    """Skip finished rows during one call of `generate`. A model that does not use DynamicCache keeps all its rows."""
    hooks = _FinishedRowHooks(stop_tokens, base.device)
    with base.register_forward_pre_hook(hooks.before, with_kwargs=True), base.register_forward_hook(hooks.after):
        yield
