"""Hollow tensors: plain CPU tensors whose storage has a size but no memory.

torch's FakeTensor would do the same job several times more slowly, and libraries notice it and take other paths.
"""

import ctypes
import itertools
import math
import mmap
import sys
from collections.abc import Sequence
from typing import Any

import torch

from pytest_qlora.core.units import GiB

# Every hollow storage points into this one untouched mapping, so that code which reads one directly finds zeros.
_SPAN = 64 * GiB
_MAP_NORESERVE = 0x4000 if sys.platform == "linux" else 0
_mapping = mmap.mmap(-1, _SPAN, flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS | _MAP_NORESERVE)
_START = ctypes.addressof(ctypes.c_char.from_buffer(_mapping))
_serial = itertools.count()
_CPU = torch.device("cpu")


def hollow_tensor(shape: Sequence[int], strides: Sequence[int], dtype: Any, size: int) -> Any:
    """Only to be called from inside a dispatch mode's handler, or with no mode active."""
    address = _START + next(_serial) * 64 % GiB  # Distinct, since libraries find tied weights by address.
    storage = torch._C._construct_storage_from_data_pointer(address, _CPU, size)
    return torch.empty(0, dtype=dtype, device=_CPU).set_(storage, 0, shape, strides)


def is_hollow(tensor: Any) -> bool:
    return bool(0 <= tensor.data_ptr() - _START < _SPAN)


def worth_computing(shape: Sequence[int], dtype: Any) -> bool:
    """Token ids, labels, padding masks and counters are computed for real, since they decide shapes and branches."""
    elements = math.prod(shape)
    if dtype in (torch.int64, torch.int32, torch.bool):
        return elements <= (1 << 24 if len(shape) <= 2 else 1 << 20)
    return elements <= 1
