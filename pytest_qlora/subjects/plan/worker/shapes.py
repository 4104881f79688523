"""The shapes of an operation's results, asked of torch's meta kernels once for each set of argument shapes."""

from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map

from pytest_qlora.core.errors import BadInput
from pytest_qlora.subjects.plan.worker import kernels
from pytest_qlora.subjects.plan.worker.hollow import worth_computing
from pytest_qlora.subjects.plan.worker.trace import Origin


class Output(NamedTuple):
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    dtype: Any
    size: int


class Outputs(NamedTuple):
    """All that follows from an operation's argument shapes."""

    outputs: list[Output | None]
    origins: dict[int, Origin]
    """Of each output that is a tensor, in the order in which the kernel allocates them."""
    container: type | None
    computable: bool
    scratch: list[int]


_results: dict[Any, Outputs] = {}


def result_of(op: Any, args: tuple[Any, ...], kwargs: dict[str, Any], key: Any) -> Outputs:
    """`key` is the `signature` of the arguments."""
    return _results.get((op, key)) or _results.setdefault((op, key), _infer(op, args, kwargs))


def signature(values: Any, tensors: list[Any]) -> tuple[Any, ...]:
    parts: list[Any] = []
    for value in values:
        if isinstance(value, Tensor):
            tensors.append(value)
            parts.append((value.shape, value.stride(), value.dtype))
        elif isinstance(value, list | tuple):
            parts.append(signature(value, tensors))
        else:
            parts.append((type(value), value))  # 1 and 1.0 are equal, but promote differently.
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
        result = kernels.SHAPES.get(op, op)(*args, **kwargs)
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
        computable=all(worth_computing(output.shape, output.dtype) for output in outputs if output),
        scratch=kernels.scratch_bytes(op, args, result),
    )
