"""Attention over a static cache in which a token's slot is its position, so that no row is ever padded."""

from typing import Any

import torch
from torch.nn.functional import scaled_dot_product_attention


class Prefill:
    """The tokens of all rows come as one sequence, and the prefix that they share comes once, with the first row."""

    def __init__(self, lengths: list[int], shared: int, slots: int, device: Any) -> None:
        """`slots` is the length of the cache to leave in `layers`; 0 leaves none."""
        spans = [torch.arange(shared if row else 0, length) for row, length in enumerate(lengths)]
        self.positions = torch.cat(spans).to(device)
        self.rows = torch.cat([torch.full_like(span, row) for row, span in enumerate(spans)]).to(device)
        self.count, self.width, self.shared, self.slots = len(lengths), max(lengths), shared, slots
        self.layers: dict[int, tuple[Any, Any]] = {}

    def _by_row(self, packed: Any, width: int) -> Any:
        _, heads, _, size = packed.shape
        grid = packed.new_zeros(self.count, width, heads, size)
        grid[self.rows, self.positions] = packed[0].transpose(0, 1)
        grid[1:, : self.shared] = grid[0, : self.shared]
        return grid.transpose(1, 2)

    def attend(self, layer: int, query: Any, key: Any, value: Any, scale: float | None) -> Any:
        keys, values = (self._by_row(packed, max(self.slots, self.width)) for packed in (key, value))
        if self.slots:
            self.layers[layer] = keys, values
        groups = query.shape[1] // key.shape[1]
        keys, values = (cache[:, :, : self.width].repeat_interleave(groups, dim=1) for cache in (keys, values))
        mixed = scaled_dot_product_attention(self._by_row(query, self.width), keys, values, is_causal=True, scale=scale)
        return mixed.transpose(1, 2)[self.rows, self.positions][None]


class Decode:
    """One new token a row. Every tensor keeps its address from step to step, as a captured graph needs."""

    def __init__(self, layers: dict[int, tuple[Any, Any]], positions: Any) -> None:
        self.layers, self.positions = layers, positions
        keys = next(iter(layers.values()))[0]
        self.rows = torch.arange(len(positions), device=positions.device)
        self._slots = torch.arange(keys.shape[2], device=positions.device)
        self._mask = keys.new_zeros(len(positions), 1, 1, keys.shape[2])

    def begin_step(self) -> None:
        self._mask.zero_().masked_fill_(self._slots > self.positions[:, None, None, None], -torch.inf)

    def attend(self, layer: int, query: Any, key: Any, value: Any, scale: float | None) -> Any:
        keys, values = self.layers[layer]
        keys[self.rows, :, self.positions] = key[:, :, 0]
        values[self.rows, :, self.positions] = value[:, :, 0]
        # The heads that share a key head pose as that many queries, which spares copying the cache for each.
        count, heads, _, size = query.shape
        grouped = query.reshape(count, key.shape[1], -1, size)
        mixed = scaled_dot_product_attention(grouped, keys, values, attn_mask=self._mask, scale=scale)
        return mixed.reshape(count, 1, heads, -1)

    def only(self, kept: Any) -> "Decode":
        """The same without the finished rows. This one is emptied layer by layer, to need no second cache."""
        layers = {layer: tuple(cache[kept] for cache in self.layers.pop(layer)) for layer in list(self.layers)}
        return Decode(layers, self.positions[kept])
