"""Norms and rotary positions in fewer passes over memory. Each is used only if it agrees with the model's own."""

from collections.abc import Callable
from contextlib import suppress
from functools import cache
from typing import Any

import torch
from torch.nn.functional import rms_norm


@torch.no_grad()
def fused_norm(module: Any) -> Callable[..., Any] | None:
    """Return a fused `forward` for an RMS norm, or None if the module is no such norm or the results differ.

    The norm's weight may be the gain, or the gain minus one. Only CUDA has a fused kernel.
    """
    weight, eps = getattr(module, "weight", None), getattr(module, "variance_epsilon", getattr(module, "eps", None))
    if not (type(module).__name__.endswith("RMSNorm") and weight is not None and weight.dim() == 1 and eps):
        return None
    own, gain = module.forward, 1 + weight.float()
    probe = (_noise(2, len(weight)) * torch.tensor([[1], [eps**0.5]])).to(weight)
    ways: tuple[Callable[[Any], Any], ...] = (
        lambda x: rms_norm(x, weight.shape, weight, eps),
        lambda x: rms_norm(x.float(), weight.shape, gain, eps).to(x.dtype),
    )
    with suppress(TypeError, RuntimeError):  # The module's `forward` may take other arguments.
        for way in (way for way in ways if _agree(way(probe), own(probe))):
            return lambda x, *rest, **named: (
                own(x, *rest, **named) if rest or named or x.dtype != probe.dtype else way(x)
            )
    return None


@cache
def faster_rotation(own: Callable[..., Any]) -> Callable[..., Any]:
    """Return a faster version of an architecture's `apply_rotary_pos_emb`, or `own` itself if the results differ."""

    def rotation(*given: Any, **named: Any) -> Any:
        if named or len(given) != 4 or len({(each.shape[-1], each.dtype) for each in given}) > 1:
            return own(*given, **named)
        query, key, cos, sin = given
        return _rotated(query, cos[:, None], sin[:, None]), _rotated(key, cos[:, None], sin[:, None])

    noise = _noise(6, 1, 3, 8).mul(8).round()  # Whole numbers give exact results in any order of operations.
    probe = (noise[:2].transpose(0, 1), noise[2:4].transpose(0, 1), noise[4], noise[5])
    with suppress(TypeError, RuntimeError, IndexError, ValueError):
        if all(map(torch.equal, rotation(*probe), own(*probe))):
            return rotation
    return own


def _rotated(x: Any, cos: Any, sin: Any) -> Any:
    half, turned = x.shape[-1] // 2, x * cos
    turned[..., :half].addcmul_(x[..., half:], sin[..., :half], value=-1)
    turned[..., half:].addcmul_(x[..., :half], sin[..., half:])
    return turned


def _agree(found: Any, expected: Any) -> bool:
    tolerance = 4 * torch.finfo(expected.dtype).eps
    same_kind = (found.shape, found.dtype) == (expected.shape, expected.dtype)
    return same_kind and torch.allclose(found, expected, rtol=tolerance, atol=tolerance * 1e-2)


def _noise(*shape: int) -> Any:
    return torch.randn(shape, generator=torch.Generator().manual_seed(0))
