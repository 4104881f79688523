"""Placeholder tensors, and the shapes of the results of operations on them.

A placeholder is a plain CPU tensor whose storage has a size but no memory. torch's FakeTensor does the same job several
times more slowly, and libraries that notice one take other code paths.
"""

import ctypes
import itertools
import math
import mmap
import sys
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map

from pytest_qlora.core.errors import BadInput
from pytest_qlora.core.units import GiB
from pytest_qlora.subjects.plan.worker.cuda import kernels
from pytest_qlora.subjects.plan.worker.trace import Origin

# Every placeholder points into this one untouched mapping, so code that reads one directly finds zeros.
_SPAN = 64 * GiB
_MAP_NORESERVE = 0x4000 if sys.platform == "linux" else 0
_mapping = mmap.mmap(-1, _SPAN, flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS | _MAP_NORESERVE)
_START = ctypes.addressof(ctypes.c_char.from_buffer(_mapping))
_serial = itertools.count()
_CPU = torch.device("cpu")


class Output(NamedTuple):
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    dtype: Any
    size: int


class Outputs(NamedTuple):
    """What an operation returns and allocates, given the shapes of its arguments."""

    outputs: list[Output | None]
    origins: dict[int, Origin]
    """The origin of each output that is a tensor, by index, in the order in which the kernel allocates them."""
    container: type | None
    """The type that holds the outputs, or None for a single tensor."""
    computable: bool
    scratch: list[int]
    """The sizes of the kernel's temporary buffers."""


_outputs_by_call: dict[Any, Outputs] = {}


def placeholder_tensor(shape: Sequence[int], strides: Sequence[int], dtype: Any, size: int) -> Any:
    """Make a placeholder of `size` bytes. Call this only in a dispatch mode's handler, or with no mode active."""
    # Each placeholder gets its own address, because libraries find tied weights by address.
    address = _START + next(_serial) * 64 % GiB
    storage = torch._C._construct_storage_from_data_pointer(address, _CPU, size)
    return torch.empty(0, dtype=dtype, device=_CPU).set_(storage, 0, shape, strides)


def is_placeholder(tensor: Any) -> bool:
    return bool(0 <= tensor.data_ptr() - _START < _SPAN)


def outputs_of(op: Any, args: tuple[Any, ...], kwargs: dict[str, Any], key: Any) -> Outputs:
    """Describe an operation's outputs. torch's meta kernel is run once for each `key`, the arguments' `signature`."""
    return _outputs_by_call.get((op, key)) or _outputs_by_call.setdefault((op, key), _infer(op, args, kwargs))


def signature(values: Any, tensors: list[Any]) -> tuple[Any, ...]:
    """Return a hashable summary of the arguments, and append each tensor among them to `tensors`."""
    parts: list[Any] = []
    for value in values:
        if isinstance(value, Tensor):
            tensors.append(value)
            parts.append((value.shape, value.stride(), value.dtype))
        elif isinstance(value, list | tuple):
            parts.append(signature(value, tensors))
        else:
            # The type is included because 1 and 1.0 are equal, but give results of different dtypes.
            parts.append((type(value), value))
    return tuple(parts)


def origin_of(op: Any, tensor: Any) -> Origin:
    return Origin(op.overloadpacket.__name__, tuple(tensor.shape), str(tensor.dtype).removeprefix("torch."))


def _infer(op: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Outputs:
    def on_meta(value: Any) -> Any:
        if isinstance(value, Tensor):
            return torch.empty_strided(value.shape, value.stride(), dtype=value.dtype, device="meta")
        return None if isinstance(value, torch.Generator) else value

    args, kwargs = tree_map(on_meta, (args, kwargs))
    if any(argument.name == "device" and argument.kwarg_only for argument in op._schema.arguments):
        kwargs["device"] = torch.device("meta")
    try:
        result = kernels.SHAPE_RULES.get(op, op)(*args, **kwargs)
    except NotImplementedError as error:
        raise BadInput(f"{op.name()} cannot be traced: its result's size depends on the weights") from error
    tensors = tree_leaves(result)
    if not any(isinstance(tensor, Tensor) for tensor in tensors):
        return Outputs([], {}, None, computable=True, scratch=[])
    outputs = [
        None
        if tensor is None
        else Output(tensor.shape, tensor.stride(), tensor.dtype, tensor.untyped_storage().nbytes())
        for tensor in tensors
    ]
    return Outputs(
        outputs,
        origins={at: origin_of(op, tensors[at]) for at in kernels.allocation_order(op, len(tensors)) if outputs[at]},
        container=None if isinstance(result, Tensor) else list if isinstance(result, list) else tuple,
        computable=all(_worth_computing(output.shape, output.dtype) for output in outputs if output),
        scratch=kernels.scratch_bytes(op, args, result),
    )


def _worth_computing(shape: Sequence[int], dtype: Any) -> bool:
    """Return whether a result is a scalar, or an integer or boolean tensor that is small enough to compute.

    Token ids, labels, padding masks and counters are computed for real, because they decide shapes and branches.
    """
    elements = math.prod(shape)
    if dtype in (torch.int64, torch.int32, torch.bool):
        return elements <= (1 << 24 if len(shape) <= 2 else 1 << 20)
    return elements <= 1
