"""Formulas for the memory of what is not traced: full fine-tuning, a model split over cards, and serving."""

from typing import NamedTuple


class Footprint(NamedTuple):
    """The bytes that a training run needs, before any sharding."""

    weights: int
    optimizer: int
    gradients: int
    activations: int


def full_fine_tuning(parameters: int, activations: int = 0) -> Footprint:
    """Count 18 bytes per parameter: 16-bit weights, AdamW's two moments and master copy, and 32-bit gradients."""
    return Footprint(2 * parameters, 12 * parameters, 4 * parameters, activations)


def per_gpu(footprint: Footprint, *, gpus: int, stage: int) -> int:
    """Return the bytes on each GPU under a ZeRO stage.

    Stage 1 shards the optimizer's state. Stage 2 also shards the gradients. Stage 3, like FSDP, also shards the
    weights.
    """
    shardable = (footprint.optimizer, footprint.gradients, footprint.weights)
    return -(-sum(shardable[:stage]) // gpus) + sum(shardable[stage:]) + footprint.activations


class TracedPeak(NamedTuple):
    """The peak bytes of a LoRA run on one card, divided by how several cards would share them."""

    layers: int
    """The number of layers."""
    in_layers: int
    """The layers' weights, adapters, gradients and optimizer state."""
    outer: int
    """The embeddings, the head and any vision or audio tower, which are not quantized or split."""
    saved: int
    """The activations that the layers keep for the backward pass."""
    temporary: int
    """The other activations, workspace, fragmentation and context."""


def layer_split(run: TracedPeak, *, gpus: int) -> int:
    """Return the bytes on the fullest card under `device_map="auto"`.

    That card holds an even share of the model, one more layer, and all the temporary memory.
    """
    share = max(-(-(run.in_layers + run.outer + run.saved) // gpus), run.outer // 2)
    return share + (run.in_layers + run.saved) // run.layers + run.temporary


def fsdp(run: TracedPeak, *, gpus: int) -> int:
    """Return the bytes on each card under FSDP.

    A card holds a shard of everything, plus whole copies of the outer weights, the current layer and the next one.
    """
    gathered = run.outer + 2 * run.in_layers // run.layers
    return -(-(run.in_layers + run.outer) // gpus) + gathered + run.saved + run.temporary


def concurrent_requests(cache_bytes: int, *, bytes_per_token: int, tokens: int) -> int:
    """Return how many requests of `tokens` tokens fit in a KV cache of `cache_bytes`."""
    return max(0, cache_bytes) // (bytes_per_token * tokens)
