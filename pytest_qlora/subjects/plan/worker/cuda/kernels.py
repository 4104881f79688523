"""The memory that torch's CUDA kernels allocate in addition to their results."""

import math
from typing import Any

import torch

from pytest_qlora.core.cards import Architecture
from pytest_qlora.core.units import KiB, MiB

aten = torch.ops.aten

BLAS = {aten.mm.default, aten.mm.out, aten.bmm.default, aten.addmm.default, aten.baddbmm.default, aten.addmm_.default}

_REDUCTION_BLOCKS = 132 * 16
"""The number of thread blocks that fill an H100. Smaller cards split a sum less, and so need a smaller buffer."""


def blas_workspaces(op: Any, args: tuple[Any, ...], architecture: Architecture) -> list[tuple[str, int]]:
    """Return the name and size of each workspace that a thread allocates at its first matmul and never frees."""
    workspaces = [("cuBLAS workspace", 32 * MiB if architecture == "hopper" else 8 * MiB + 128 * KiB)]
    if op is aten.addmm.default and args[0].dim() == 1:
        workspaces.append(("cuBLASLt workspace", 1 * MiB))
    return workspaces


def allocation_order(op: Any, outputs: int) -> list[int]:
    """Return the indices of an operation's outputs, in the order in which its kernel allocates them."""
    return [1, 0] if op is aten.native_dropout.default else list(range(outputs))


def scratch_bytes(op: Any, args: tuple[Any, ...], result: Any) -> list[int]:
    """Return the sizes of the buffers that a kernel allocates after its result and frees before it returns."""
    if op is aten._softmax_backward_data.default:
        return [args[1].nbytes, *_contiguous_copies(args[0])]
    if op in (aten._softmax.default, aten._log_softmax.default, aten._log_softmax_backward_data.default):
        return _contiguous_copies(args[0])
    if op is aten._safe_softmax.default:
        return [args[0].numel()]
    if op is aten.native_layer_norm.default:
        return _contiguous_copies(args[0])
    if op in (aten.mm.default, aten.bmm.default):
        return [matrix.nbytes for matrix in args if not _suits_cublas(matrix)]
    if op is aten.sum.dim_IntList and args[1]:
        return _reduction_staging(args[0], args[1], result)
    return []


def dropout(input: Any, p: float = 0.5, training: bool = True, inplace: bool = False) -> Any:
    """Apply dropout with CUDA's fused kernel, which keeps a mask of one byte per element."""
    if training and 0 < p < 1 and not inplace:
        return torch.native_dropout(input, p, True)[0]
    return (torch.dropout_ if inplace else torch.dropout)(input, p, training)


def _contiguous_copies(tensor: Any) -> list[int]:
    return [] if tensor.is_contiguous() else [tensor.nbytes]


def _suits_cublas(matrix: Any) -> bool:
    """Return whether cuBLAS can read the matrix as it is stored. Otherwise torch copies it first."""
    (rows, columns), (down, across) = matrix.shape[-2:], matrix.stride()[-2:]
    return bool(1 in (rows, columns) or (across == 1 and down >= columns) or (down == 1 and across >= rows))


def _reduction_staging(source: Any, dims: list[int], result: Any) -> list[int]:
    """Return the size of the buffer for partial sums, if the sum is split over thread blocks (Reduce.cuh).

    That happens to a long sum down the columns, such as the gradient of a bias or of a norm's weight.
    """
    if source.dim() < 2 or not result.numel() or not source.stride(-1):
        return []
    if source.dim() - 1 in [dim % source.dim() for dim in dims]:
        return []
    per_thread, blocks = math.ceil(source.numel() / result.numel() / 4), math.ceil(result.numel() / 128)
    if per_thread < 256 or blocks > _REDUCTION_BLOCKS:
        return []
    splits = max(min(math.ceil(_REDUCTION_BLOCKS / blocks), math.ceil(per_thread / 16)), math.ceil(per_thread / 256))
    return [4 * result.numel() * splits * 128] if splits > 1 else []


def _grouped_mm(left: Any, right: Any, offs: Any = None, bias: Any = None, out_dtype: Any = None) -> Any:
    """Return an empty result. torch's own shape rule accepts only bfloat16, but the CUDA kernel accepts more."""
    groups = [len(offs)] if left.dim() == right.dim() == 2 else [len(left)] if left.dim() == right.dim() else []
    return left.new_empty((*groups, left.shape[-2], right.shape[-1]), dtype=out_dtype)


SHAPE_RULES = {aten._grouped_mm.default: _grouped_mm}
"""Functions that give an operation's result shape, where torch's meta kernel cannot."""
