"""One step's attention on a CPU in fp32, as weighted sums of the cache's rows.

A step's products have as few rows as there are heads to a key head. BLAS spends most of such a product rearranging the
cache; `embedding_bag` reads it in place.
"""

from typing import Any

import torch
from torch.nn.functional import embedding_bag


def takes_bags(tensor: Any) -> bool:
    return bool(tensor.is_cpu and tensor.dtype == torch.float32)


def attend_by_bags(queries: Any, keys: Any, values: Any, mask: Any, scale: float | None) -> Any:
    """Attention to as many slots as the mask has. Fastest if `keys.mT` and `values` are contiguous."""
    used, queries = mask.shape[-1], queries * (queries.shape[-1] ** -0.5 if scale is None else scale)
    mostly_empty = 2 * used < keys.shape[2]  # A bag of keys reads the empty slots too.
    scores = queries @ keys[:, :, :used].mT if mostly_empty else _product(queries, keys.mT)[..., :used]
    return _product((scores + mask).softmax(dim=-1), values)


def _product(weights: Any, tables: Any) -> Any:
    """`weights @ tables`, leaving out the rows of a table that have no weight."""
    *batch, height, width = tables.shape
    starts = torch.arange(0, tables.numel() // width, height).view(*batch, 1, 1)
    picks = (starts + torch.arange(weights.shape[-1])).expand_as(weights).flatten(end_dim=-2)
    sums = embedding_bag(picks, tables.reshape(-1, width), mode="sum", per_sample_weights=weights.flatten(end_dim=-2))
    return sums.view(*weights.shape[:-1], width)
