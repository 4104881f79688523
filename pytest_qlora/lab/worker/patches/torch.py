"""Patches of torch."""

from contextlib import AbstractContextManager
from typing import Any
from unittest.mock import patch

import numpy as np
import torch

_ORIGINAL_BUCKETIZE = torch.bucketize
_MOST_BOUNDS = 15
"""The 16 values of a 4-bit type have this many bounds between them."""
_CHUNK = 2**16
"""This many values stay in the processor's cache while they are compared with all the bounds."""


def faster_bucketize() -> AbstractContextManager[object]:
    """Replace `torch.bucketize`, which bitsandbytes calls on every weight when it quantizes on a CPU."""
    return patch.object(torch, "bucketize", bucketize)


def bucketize(values: Any, bounds: Any, **options: Any) -> Any:
    """Give the result of `torch.bucketize` by one vectorized comparison for each bound, not a search for each value."""
    plain = all(torch.is_tensor(x) and x.is_cpu and x.dtype == torch.float32 and x.dim() == 1 for x in (values, bounds))
    if not plain or options != {"out_int32": True} or len(bounds) > _MOST_BOUNDS:
        return _ORIGINAL_BUCKETIZE(values, bounds, **options)
    found = torch.empty(len(values), dtype=torch.int32)
    given, limits, places = values.detach().numpy(), bounds.numpy(), found.numpy()
    for start in range(0, len(given), _CHUNK):
        at_or_below = given[start : start + _CHUNK] <= limits[:, None]  # NaN is above every bound, as in torch.
        places[start : start + _CHUNK] = len(limits) - at_or_below.view(np.uint8).sum(axis=0, dtype=np.uint8)
    return found
