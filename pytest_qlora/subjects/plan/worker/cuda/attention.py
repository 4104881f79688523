"""Models of CUDA's attention kernels: which one SDPA picks on each architecture, and what each one allocates."""

from collections.abc import Callable
from typing import Any, Literal

import torch

from pytest_qlora.subjects.plan.worker.cuda.allocator import round_up
from pytest_qlora.subjects.plan.worker.cuda.autocast import cast, without_autocast
from pytest_qlora.subjects.plan.worker.tracer import Tracer

Kernel = Literal["cudnn", "flash", "efficient", "math"]


def sdpa(
    tracer: Tracer,
    query: Any,
    key: Any,
    value: Any,
    attn_mask: Any = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Any:
    """Allocate what `scaled_dot_product_attention` allocates on CUDA, and return a tensor of the result's shape."""
    with_autocast = torch.is_autocast_enabled("cpu")
    with without_autocast():
        if with_autocast:  # torch's C++ code casts the arguments from the last to the first.
            attn_mask, value, key, query = cast([attn_mask, value, key, query], torch.get_autocast_dtype("cpu"))
        kernel = _choose_kernel(tracer, query, key, value, attn_mask)
        if attn_mask is not None and attn_mask.dtype == torch.bool:
            attn_mask = torch.empty(attn_mask.shape, dtype=query.dtype)
        if kernel == "math":
            return torch._scaled_dot_product_attention_math(
                query, key, value, attn_mask, dropout_p, is_causal, scale=scale, enable_gqa=enable_gqa
            )[0]
        if kernel == "efficient" and attn_mask is not None and attn_mask.shape[-1] % 8:
            attn_mask = torch.nn.functional.pad(attn_mask, (0, -attn_mask.shape[-1] % 8))
        return _Attention.apply(tracer, kernel, torch.is_grad_enabled(), query, key, value, attn_mask)


def flash_functions(tracer: Tracer) -> tuple[Callable[..., Any], Callable[..., Any]]:
    """Return models of the flash-attn package's two functions: one for padded batches, one for unpadded rows."""

    def padded(query: Any, key: Any, value: Any, **_: Any) -> Any:
        by_head = [tensor.transpose(1, 2) for tensor in (query, key, value)]
        return _Attention.apply(tracer, "flash", torch.is_grad_enabled(), *by_head, None).transpose(1, 2)

    def unpadded(query: Any, key: Any, value: Any, **_: Any) -> Any:
        return padded(query[None], key[None], value[None])[0]

    return padded, unpadded


def _choose_kernel(tracer: Tracer, query: Any, key: Any, value: Any, mask: Any) -> Kernel:
    """Return the kernel that SDPA picks for these arguments on the traced architecture."""
    half, width = query.dtype != torch.float32, max(query.shape[-1], value.shape[-1])
    if mask is not None and mask.requires_grad:
        return "math"
    if half and width <= 256:
        if tracer.architecture == "hopper" and width % 8 == 0:
            return "cudnn"
        if tracer.architecture != "turing" and mask is None and query.shape[-1] == value.shape[-1]:
            return "flash"
    return "efficient" if query.shape[1] == key.shape[1] and width % (8 if half else 4) == 0 else "math"


class _Attention(torch.autograd.Function):
    """The allocations of a fused attention kernel. Inputs and output have the shape (batch, heads, length, width)."""

    @staticmethod
    def forward(
        ctx: Any, tracer: Tracer, kernel: Kernel, grad: bool, query: Any, key: Any, value: Any, mask: Any
    ) -> Any:
        ctx.tracer, ctx.kernel = tracer, kernel
        seeds = [_allocate_bytes(8), _allocate_bytes(8)] if kernel != "efficient" else []
        width = value.shape[-1]
        as_query = kernel != "efficient" and width == query.shape[-1]
        output = torch.empty_like(query) if as_query else _empty_heads_last(query, width)
        training = grad and any(ctx.needs_input_grad)
        log_sum_exp = torch.empty(query.shape[:-1], dtype=torch.float32) if training or kernel == "flash" else None
        if kernel == "efficient" and query.shape[-1] > 128 and query.dtype != torch.float32:
            with tracer.as_workspace():
                _allocate_bytes(4 * output.numel())
        ctx.save_for_backward(query, key, value, mask, output, log_sum_exp, *seeds)
        return output

    @staticmethod
    def backward(ctx: Any, grad: Any) -> tuple[Any, ...]:
        query, key, value, *_ = ctx.saved_tensors
        if ctx.kernel == "cudnn":
            grads = [torch.empty_like(tensor) for tensor in (query, key, value)]
        else:
            grad = grad.transpose(1, 2).contiguous()
            grads = [_empty_heads_last(tensor, tensor.shape[-1]) for tensor in (query, key, value)]
        with ctx.tracer.as_workspace():
            scratch = [_allocate_bytes(size) for size in _backward_scratch(ctx.kernel, query, key, value)]
        del scratch
        return None, None, None, *grads, None


def _backward_scratch(kernel: Kernel, query: Any, key: Any, value: Any) -> list[int]:
    """Return the sizes of a kernel's temporary buffers in the backward pass.

    They hold row statistics, the query's gradient in float32 and, with grouped heads, the gradients of key and value
    before these are summed over each group.
    """
    batch, heads, length, width = query.shape
    grouped = heads != key.shape[1]
    ungrouped = [tensor.nbytes * heads // tensor.shape[1] for tensor in (key, value)] if grouped else []
    if kernel == "cudnn":
        return [batch * heads * length * (4 + 4 * width) + sum(ungrouped) + 256]
    if kernel == "flash":
        rows = batch * heads * round_up(length, 128)
        return [4 * rows, 4 * rows * round_up(width, 32), *ungrouped]
    accumulated = round_up(width, 64) + (round_up(width, 128) if width > 128 else 0)
    return [4 * batch * heads * length, 4 * batch * heads * round_up(length, 64) * accumulated]


def _allocate_bytes(size: int) -> Any:
    return torch.empty(size, dtype=torch.uint8)


def _empty_heads_last(like: Any, width: int) -> Any:
    """Make a (batch, heads, length, width) tensor that is stored in the order (batch, length, heads, width)."""
    batch, heads, length, _ = like.shape
    strides = (length * heads * width, width, heads * width, 1)
    return torch.empty_strided((batch, heads, length, width), strides, dtype=like.dtype)
