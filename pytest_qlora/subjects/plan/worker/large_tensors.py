"""Names the large tensors of a trace, so that an out-of-memory message can be matched to one of them."""

import math
from typing import Any

from pytest_qlora.core.units import MiB
from pytest_qlora.subjects.memory.evidence import Shape
from pytest_qlora.subjects.plan.evidence import LargeTensor, Tenant
from pytest_qlora.subjects.plan.worker.cuda.allocator import segment_for
from pytest_qlora.subjects.plan.worker.trace import Origin, PhaseStart, Trace

_BY_TENANT: dict[Tenant, str] = {
    "adapters": "a trained weight",
    "gradients": "a gradient",
    "optimizer": "optimizer state",
}


def large_tensors(trace: Trace, config: Any) -> list[LargeTensor]:
    """Return the tensors of more than 1 MiB, largest first, with one entry for each description and size."""
    found: dict[tuple[str, int], LargeTensor] = {}
    seen = set()
    mark = PhaseStart("load")
    for event in trace.events:
        if isinstance(event, PhaseStart):
            mark = event
        elif isinstance(event, int) and event >= 0 and (size := trace.sizes[event]) > MiB:
            origin, tenant = trace.origins[event], trace.tenants[event]
            if (origin, tenant, size) not in seen:
                seen.add((origin, tenant, size))
                what = _describe(origin, tenant, mark.shape, config)
                tensor = LargeTensor(
                    what=what,
                    shape=origin.shape,
                    dtype=origin.dtype,
                    phase=mark.phase,
                    size_bytes=size,
                    segment_bytes=segment_for(size),
                )
                found.setdefault((what, size), tensor)
    return sorted(found.values(), key=lambda tensor: -tensor.size_bytes)


def saved_activation_bytes(trace: Trace, config: Any) -> int:
    """Return the most bytes of activations, not counting logits, that exist at the start of a backward pass."""
    held = most = 0
    for event in trace.events:
        if isinstance(event, PhaseStart) and event.phase == "backward":
            most = max(most, held)
        elif isinstance(event, int):
            number = max(event, ~event)
            if trace.tenants[number] == "activations" and config.vocab_size not in trace.origins[number].shape:
                held += trace.sizes[number] * (1 if event >= 0 else -1)
    return most


def _describe(origin: Origin, tenant: Tenant, batch: Shape | None, config: Any) -> str:
    """Say in words what a tensor probably holds, judging by its tenant and its shape."""
    shape = origin.shape
    if tenant in _BY_TENANT:
        return _BY_TENANT[tenant]
    if not shape:
        return f"the {origin.operation}" if "workspace" in origin.operation else f"scratch space of {origin.operation}"
    if batch is None:
        if len(shape) == 1:
            return "the block set aside for the weights" if origin.dtype == "float16" else "quantization constants"
        return "the embeddings or the output head" if config.vocab_size in shape else "a weight of the base"
    if tenant == "workspace":
        return "a dequantized weight" if len(shape) == 2 and origin.operation == "empty" else "a kernel's scratch space"
    if len(shape) >= 3 and shape[-2:] == (batch.length, batch.length) and math.prod(shape) > batch.tokens * shape[-1]:
        return "the attention scores"
    if len(shape) == 4 and shape[1:] == (1, batch.length, batch.length):
        return "the attention mask"
    if shape[-1] == config.vocab_size:
        return "the logits"
    if shape[0] == config.vocab_size:
        return "a copy of the embeddings or the output head"
    if shape[-1] == getattr(config, "intermediate_size", None):
        return "the activations inside an MLP"
    if shape[-1] == config.hidden_size:
        return "the hidden states"
    return "the queries, keys or values" if len(shape) >= 4 else f"the result of {origin.operation}"
