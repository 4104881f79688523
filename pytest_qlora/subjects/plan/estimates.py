"""Memory by arithmetic, for the ways of training and serving that are not traced."""

from typing import NamedTuple


class Footprint(NamedTuple):
    weights: int
    optimizer: int
    gradients: int
    activations: int


def full_fine_tuning(parameters: int, activations: int = 0) -> Footprint:
    """18 bytes a parameter: 16-bit weights, AdamW's two moments and master copy, and 32-bit gradients."""
    return Footprint(2 * parameters, 12 * parameters, 4 * parameters, activations)


def per_gpu(footprint: Footprint, *, gpus: int, stage: int) -> int:
    """ZeRO's stage 1 shards the optimizer, 2 the gradients too, and 3, like FSDP, the weights as well."""
    shardable = (footprint.optimizer, footprint.gradients, footprint.weights)
    return -(-sum(shardable[:stage]) // gpus) + sum(shardable[stage:]) + footprint.activations


class Traced(NamedTuple):
    """The peak of a LoRA run on one card, in the parts that several cards share differently."""

    layers: int
    in_layers: int
    """The layers' weights, adapters, gradients and optimizer state."""
    outer: int
    """The embeddings, the head and any vision or audio tower, which are not quantized or split."""
    saved: int
    """The activations that the layers keep for the backward pass."""
    passing: int
    """The other activations, workspace, fragmentation and context."""


def layer_split(run: Traced, *, gpus: int) -> int:
    """The fullest card under `device_map="auto"`: an even share, a layer more, and all that passes."""
    share = max(-(-(run.in_layers + run.outer + run.saved) // gpus), run.outer // 2)
    return share + (run.in_layers + run.saved) // run.layers + run.passing


def fsdp(run: Traced, *, gpus: int) -> int:
    """Each card holds a shard of everything, and gathers the outer weights, the current layer and the next."""
    gathered = run.outer + 2 * run.in_layers // run.layers
    return -(-(run.in_layers + run.outer) // gpus) + gathered + run.saved + run.passing


def concurrent_requests(cache_bytes: int, *, bytes_per_token: int, tokens: int) -> int:
    return max(0, cache_bytes) // (bytes_per_token * tokens)
