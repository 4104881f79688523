"""Attention over a static cache in which a token's slot is its position, so that no row is ever padded."""

from typing import Any

import torch
from torch.nn.functional import scaled_dot_product_attention

from pytest_qlora.worker.fast.bags import attend_by_bags, takes_bags


class Prefill:
    """The tokens of some rows come as one sequence. The prefix that all rows share comes once, with the first."""

    def __init__(self, lengths: list[int], shared: int, slots: int, device: Any) -> None:
        """`slots` is the length of the cache to leave in `layers`; 0 leaves none."""
        self.lengths, self.shared, self.slots, self.device = lengths, shared, slots, device
        self.layers: dict[int, tuple[Any, ...]] = {}
        self._prefixes: dict[int, list[Any]] = {}

    def select(self, part: range) -> None:
        """The rows of the next pass. The first pass starts at row 0."""
        spans = [torch.arange(self.shared if row else 0, self.lengths[row]) for row in part]
        self.positions = torch.cat(spans).to(self.device)
        self._rows = torch.cat([torch.full_like(span, row) for row, span in enumerate(spans)]).to(self.device)
        self._part, self._width = part, max(self.lengths[row] for row in part)

    def _by_row(self, packed: Any, cache: Any = None) -> Any:
        if cache is None:
            grid = _empty(packed, len(self._part), self._width)
        else:
            grid = cache[self._part.start : self._part.stop, :, : self._width]
        grid.transpose(1, 2)[self._rows, self.positions] = packed[0].transpose(0, 1)
        return grid

    def attend(self, layer: int, query: Any, key: Any, value: Any, scale: float | None) -> Any:
        if self.slots and layer not in self.layers:
            self.layers[layer] = tuple(_empty(packed, len(self.lengths), self.slots) for packed in (key, value))
        grids = list(map(self._by_row, (key, value), self.layers.get(layer, (None, None))))
        if layer not in self._prefixes:
            self._prefixes[layer] = [grid[0, :, : self.shared].clone() for grid in grids]
        for grid, prefix in zip(grids, self._prefixes[layer], strict=True):
            grid[:, :, : self.shared] = prefix
        keys, values = (grid.repeat_interleave(query.shape[1] // key.shape[1], dim=1) for grid in grids)
        mixed = scaled_dot_product_attention(self._by_row(query), keys, values, is_causal=True, scale=scale)
        return mixed.transpose(1, 2)[self._rows, self.positions][None]


def _empty(like: Any, rows: int, slots: int) -> Any:
    """Rows by heads by slots, with a token's heads side by side on CUDA, and a head's slots on a CPU."""
    _, heads, _, size = like.shape
    if like.is_cuda:
        return like.new_zeros(rows, slots, heads, size).transpose(1, 2)
    return like.new_zeros(rows, heads, slots, size)


class Decode:
    """One new token a row. Every tensor keeps its address from step to step, as a captured graph needs."""

    def __init__(self, layers: dict[int, tuple[Any, ...]], positions: Any) -> None:
        self.layers, self.positions = layers, positions
        keys = next(iter(layers.values()))[0]
        self.rows = torch.arange(len(positions), device=positions.device)
        self._slots = torch.arange(keys.shape[2], device=positions.device)
        self._mask = keys.new_zeros(len(positions), 1, 1, keys.shape[2])
        self._used: int = keys.shape[2]
        if takes_bags(keys):
            for layer, (keys, values) in layers.items():  # In place, to need no second cache.
                layers[layer] = (keys.mT.contiguous().mT, values)

    def begin_step(self) -> None:
        self._mask.zero_().masked_fill_(self._slots > self.positions[:, None, None, None], -torch.inf)
        if not self.positions.is_cuda:  # No graph fixes the shapes there.
            self._used = int(self.positions.max()) + 1

    def attend(self, layer: int, query: Any, key: Any, value: Any, scale: float | None) -> Any:
        keys, values = self.layers[layer]
        keys[self.rows, :, self.positions] = key[:, :, 0]
        values[self.rows, :, self.positions] = value[:, :, 0]
        # The heads that share a key head pose as that many queries, which spares copying the cache for each.
        count, heads, _, size = query.shape
        grouped = query.reshape(count, key.shape[1], -1, size)
        mask = self._mask[..., : self._used]
        if takes_bags(keys):
            mixed = attend_by_bags(grouped, keys, values, mask, scale)
        else:
            keys, values = keys[:, :, : self._used], values[:, :, : self._used]
            mixed = scaled_dot_product_attention(grouped, keys, values, attn_mask=mask, scale=scale)
        return mixed.reshape(count, 1, heads, -1)

    def only(self, kept: Any) -> "Decode":
        """The same without the finished rows. This one is emptied layer by layer, to need no second cache."""
        layers = {layer: tuple(cache[kept] for cache in self.layers.pop(layer)) for layer in list(self.layers)}
        return Decode(layers, self.positions[kept])
