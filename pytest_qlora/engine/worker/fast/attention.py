"""Attention over a static cache in which a token's slot is its position, so that no row is ever padded."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch.backends.cuda import SDPAParams, can_use_flash_attention
from torch.nn.functional import embedding_bag, scaled_dot_product_attention


@dataclass(frozen=True)
class Layer:
    """The attention settings that one layer passes to the attention function."""

    number: int
    """The index of this layer's call among the attention calls of one forward pass."""
    scale: float | None
    window: int | None
    own: Callable[[Any, Any, Any, Any], Any] | None
    """The architecture's function of query, key, value and mask, if that does more than plain attention."""


def _mask(positions: Any, slots: int, window: int | None, dtype: Any) -> Any:
    """Return the causal mask to add to the scores. Its shape is that of `positions`, followed by `slots`."""
    behind = positions[..., None] - torch.arange(slots, device=positions.device)
    hidden = (behind < 0) | (behind >= window) if window else behind < 0
    return torch.zeros_like(hidden, dtype=dtype).masked_fill_(hidden, -torch.inf)


class Prefill:
    """Attention over prompts that are packed into one sequence. Their shared prefix comes once, with the first row."""

    def __init__(self, lengths: list[int], shared: int, slots: int, device: Any) -> None:
        """`shared` is the prefix's length, and `slots` that of the cache to build in `layers` (0 builds none)."""
        self.lengths, self.shared, self.slots, self.device = lengths, shared, slots, device
        self.layers: dict[int, tuple[Any, ...]] = {}
        self._prefixes: dict[int, list[Any]] = {}

    def select(self, part: range) -> None:
        """Choose the rows of the next pass. The first pass must start at row 0."""
        lengths = torch.tensor([self.lengths[row] for row in part])[:, None]
        skipped = torch.tensor([self.shared if row else 0 for row in part])[:, None]
        self._part, self._ahead = part, self.shared if part.start else 0
        slots = torch.arange(int(lengths.max()))
        own = (slots >= skipped) & (slots < lengths)
        # `sources` maps each (row, slot) to its index in the sequence. Past its end, a row repeats its last token.
        sources = torch.where(slots < skipped, slots, self._ahead + own.flatten().cumsum(0).view_as(own) - 1)
        self.positions = slots.expand_as(own)[own].to(self.device)
        self._sources, self._cells = sources.flatten().to(self.device), own.flatten().nonzero()[:, 0].to(self.device)
        self._query_sources = (self._sources - self._ahead).clamp(min=0)

    def _by_row(self, tokens: Any, sources: Any) -> Any:
        return tokens.index_select(0, sources).unflatten(0, (len(self._part), -1)).transpose(1, 2)

    def attend(self, layer: Layer, query: Any, key: Any, value: Any) -> Any:
        queries, *pair = (packed[0].transpose(0, 1) for packed in (query, key, value))
        if self._part.start:
            pair = [torch.cat(both) for both in zip(self._prefixes[layer.number], pair, strict=True)]
        elif self._part.stop < len(self.lengths):
            self._prefixes[layer.number] = [tokens[: self.shared].clone() for tokens in pair]
        keys, values = (self._by_row(tokens, self._sources) for tokens in pair)
        if self.slots:
            if not self._part.start:
                self.layers[layer.number] = tuple(_empty(new, len(self.lengths), self.slots) for new in (key, value))
            for cache, grid in zip(self.layers[layer.number], (keys, values), strict=True):
                cache[self._part.start : self._part.stop, :, : grid.shape[2]] = grid
        mixed = _causal(layer, self._by_row(queries, self._query_sources), keys, values)
        return mixed.flatten(end_dim=1).index_select(0, self._cells)[None]


def _causal(layer: Layer, queries: Any, keys: Any, values: Any) -> Any:
    """Compute causal attention. The result's first axes are rows, slots and heads."""
    width, mask = keys.shape[2], None
    if layer.own or (layer.window and width > layer.window):
        mask = _mask(torch.arange(width, device=keys.device), width, layer.window, keys.dtype)[None, None]
    if layer.own:
        return layer.own(queries, keys, values, mask)
    # CUDA's memory-efficient kernel cannot share a key head between query heads.
    shares = keys.is_cpu or can_use_flash_attention(SDPAParams(queries, keys, values, mask, 0.0, mask is None, True))
    if not shares:
        keys, values = (grid.repeat_interleave(queries.shape[1] // grid.shape[1], dim=1) for grid in (keys, values))
    options = {"attn_mask": mask, "is_causal": mask is None, "scale": layer.scale, "enable_gqa": shares}
    return scaled_dot_product_attention(queries, keys, values, **options).transpose(1, 2)


def _empty(like: Any, rows: int, slots: int) -> Any:
    """Allocate a cache with the axes rows, heads and slots.

    In memory, a token's heads lie side by side on CUDA, and a head's slots lie side by side on a CPU.
    """
    _, heads, _, size = like.shape
    if like.is_cuda:
        return like.new_zeros(rows, slots, heads, size).transpose(1, 2)
    return like.new_zeros(rows, heads, slots, size)


class Decode:
    """Attention for one new token in each row. Tensors keep their addresses between steps, as a CUDA graph needs."""

    def __init__(self, layers: dict[int, tuple[Any, ...]], positions: Any) -> None:
        self.layers, self.positions = layers, positions
        keys = next(iter(layers.values()))[0]
        self.rows = torch.arange(len(positions), device=positions.device)
        self._masks: dict[int | None, Any] = {}
        self._used: int = keys.shape[2]
        if uses_embedding_bag(keys):
            # Each layer is replaced in turn, so that no second cache is needed.
            for layer, (keys, values) in layers.items():
                layers[layer] = (keys.mT.contiguous().mT, values)

    def begin_step(self) -> None:
        self._masks.clear()
        if not self.positions.is_cuda:  # On a CPU no graph fixes the shapes, so unused slots can be skipped.
            self._used = int(self.positions.max()) + 1

    def attend(self, layer: Layer, query: Any, key: Any, value: Any) -> Any:
        keys, values = self.layers[layer.number]
        keys[self.rows, :, self.positions] = key[:, :, 0]
        values[self.rows, :, self.positions] = value[:, :, 0]
        if layer.window not in self._masks:
            self._masks[layer.window] = _mask(self.positions[:, None, None], self._used, layer.window, keys.dtype)
        mask, used = self._masks[layer.window], (keys[:, :, : self._used], values[:, :, : self._used])
        if layer.own:
            return layer.own(query, *used, mask)
        # Query heads that share a key head are treated as several queries, so the cache is not copied for each.
        count, heads, _, size = query.shape
        grouped = query.reshape(count, key.shape[1], -1, size)
        if uses_embedding_bag(keys):
            mixed = attend_with_embedding_bag(grouped, keys, values, mask, layer.scale)
        else:
            mixed = scaled_dot_product_attention(grouped, *used, attn_mask=mask, scale=layer.scale)
        return mixed.reshape(count, 1, heads, -1)

    def only(self, kept: Any) -> "Decode":
        """Return a Decode of the `kept` rows. This one is emptied layer by layer, so that no second cache is needed."""
        layers = {layer: tuple(cache[kept] for cache in self.layers.pop(layer)) for layer in list(self.layers)}
        return Decode(layers, self.positions[kept])


def uses_embedding_bag(tensor: Any) -> bool:
    """Whether to compute attention with `embedding_bag`, which is done for float32 on a CPU."""
    return bool(tensor.is_cpu and tensor.dtype == torch.float32)


def attend_with_embedding_bag(queries: Any, keys: Any, values: Any, mask: Any, scale: float | None) -> Any:
    """Attend with `embedding_bag` to as many slots as the mask has.

    Fastest if `keys.mT` and `values` are contiguous.
    """
    used, queries = mask.shape[-1], queries * (queries.shape[-1] ** -0.5 if scale is None else scale)
    mostly_empty = 2 * used < keys.shape[2]  # `embedding_bag` would read the keys' empty slots too.
    scores = queries @ keys[:, :, :used].mT if mostly_empty else _product(queries, keys.mT)[..., :used]
    return _product((scores + mask).softmax(dim=-1), values)


def _product(weights: Any, tables: Any) -> Any:
    """Return `weights @ tables`, ignoring the rows of a table beyond the last column of `weights`."""
    *batch, height, width = tables.shape
    starts = torch.arange(0, tables.numel() // width, height).view(*batch, 1, 1)
    picks = (starts + torch.arange(weights.shape[-1])).expand_as(weights).flatten(end_dim=-2)
    sums = embedding_bag(picks, tables.reshape(-1, width), mode="sum", per_sample_weights=weights.flatten(end_dim=-2))
    return sums.view(*weights.shape[:-1], width)
