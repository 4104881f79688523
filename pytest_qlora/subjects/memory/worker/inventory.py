"""Lists the tensors that a loaded base holds, and measures the memory that loading it took."""

import gc
import inspect
import math
import re
import tempfile
from collections import Counter
from collections.abc import Iterator
from contextlib import suppress
from itertools import accumulate
from pathlib import Path
from typing import Any

import torch
from bitsandbytes.functional import name2qmap
from bitsandbytes.nn import Linear4bit, Linear8bitLt
from transformers import BitsAndBytesConfig

from pytest_qlora.lab.jobs import ModelSpec, TrainerSpec
from pytest_qlora.lab.worker.load import load_base, padding_tokenizer
from pytest_qlora.lab.worker.trainer import BRIEF, build_trainer
from pytest_qlora.subjects.memory.evidence import Holding, Inventory, InventoryJob, Kind
from pytest_qlora.subjects.memory.worker.window import synthetic_rows, worst_shape

_COPIED_SHARE = 1 / 8
"""The share of the parameters' bytes that the UnregisteredWeights fault copies.

No fixed size would be both noticeable next to a large base and small enough to fit next to a small one.
"""


def take_inventory(job: InventoryJob) -> Inventory:
    before, rounding_before = _device_bytes(job.model.device)
    model = load_base(job.loaded_as or job.model)
    if job.unregistered_weights:
        model.cached_weights = _copies_of_weights(model)
    held, rounding = _device_bytes(job.model.device)
    quantized = [module for module in model.modules() if isinstance(module, Linear4bit | Linear8bitLt)]
    holdings = _holdings(model, quantized)
    if rounding > rounding_before:
        holdings.append(Holding(kind="rounding", size_bytes=rounding - rounding_before))
    if job.unregistered_weights:
        del model.cached_weights  # The workspace and the trainer may need the room.

    workspace = _workspace_bytes(quantized, model, job.trainer)
    head_is_quantized = any(module is model.get_output_embeddings() for module in quantized)
    upcast = _upcast_bytes(model, job.model, job.trainer) if job.trainer else None
    return Inventory(
        device=job.model.device,
        declared=_declared_settings(job.model),
        live=_live_settings(quantized),
        holdings=holdings,
        measured_bytes=held - before,
        quantized_parameters=sum(module.in_features * module.out_features for module in quantized),
        head_is_quantized=head_is_quantized,
        repacked_modules=_count_repacked(quantized),
        workspace_bytes=workspace,
        upcast_bytes=upcast,
    )


def _copies_of_weights(model: Any) -> list[Any]:
    """Copy weights on the base's device. The smallest go first, so that a card that fills up holds the most copies."""
    weights = sorted((parameter.data for parameter in model.parameters()), key=lambda weight: weight.nbytes)
    missing_bytes = _COPIED_SHARE * sum(weight.nbytes for weight in weights)
    copies = []
    with suppress(torch.OutOfMemoryError):
        for weight in weights:
            if missing_bytes <= 0:
                break
            # Copy only part of the last weight, because one embedding or one layer's experts can exceed the share.
            copies.append(weight.flatten()[: math.ceil(missing_bytes / weight.element_size())].clone())
            missing_bytes -= copies[-1].nbytes
    return copies


def _device_bytes(device: str) -> tuple[int, int]:
    """Return the bytes in use on the device, found without the model, and how many are the allocator's rounding."""
    gc.collect()
    if device == "cuda":
        counters = torch.cuda.memory_stats()
        allocated = counters.get("allocated_bytes.all.current", 0)
        return allocated, allocated - counters.get("requested_bytes.all.current", 0)
    tensors = (found for found in gc.get_objects() if issubclass(type(found), torch.Tensor))
    return sum(dict(_address_and_size(tensor) for tensor in tensors if tensor.device.type == "cpu").values()), 0


def _address_and_size(tensor: Any) -> tuple[int, int]:
    """Describe the tensor and not its storage, because on a CPU many weights are views of one mapped file."""
    return tensor.data_ptr(), tensor.numel() * tensor.element_size()


def _quantized_parts(module: Any) -> Iterator[tuple[Kind, Any]]:
    yield "packed weights", module.weight
    if isinstance(module, Linear8bitLt):
        yield "scales", module.weight.SCB if module.weight.SCB is not None else module.state.SCB
        return
    state = module.weight.quant_state
    yield from (("scales", state.absmax), ("metadata", state.code))
    if state.nested:
        yield from (("nested scales", state.state2.absmax), ("metadata", state.state2.code), ("metadata", state.offset))


def _holdings(model: Any, quantized: list[Any]) -> list[Holding]:
    """Add up the base's tensors by kind, name and dtype."""
    seen: set[int] = set()
    sizes: Counter[tuple[Any, ...]] = Counter()
    elements: Counter[tuple[Any, ...]] = Counter()

    def add(kind: Kind, tensor: Any, name: str = "", role: str | None = None, count: int | None = None) -> None:
        address, size = _address_and_size(tensor)
        if address not in seen and tensor.device == model.device:  # Tied weights are one tensor, and count once.
            seen.add(address)
            key = (kind, name, str(tensor.dtype).removeprefix("torch."), role)
            sizes[key] += size
            elements[key] += count or tensor.numel()

    for module in quantized:
        for kind, tensor in _quantized_parts(module):
            add(kind, tensor, count=module.in_features * module.out_features if kind == "packed weights" else None)
    for table in name2qmap.values():  # bitsandbytes keeps its own copy of the lookup table for nested scales.
        add("metadata", table)
    tables = [module for module in model.modules() if isinstance(module, torch.nn.Embedding)]
    embeddings = {id(module.weight) for module in (*tables, model.get_output_embeddings()) if module is not None}
    for name, tensor in model.named_parameters():
        role = "embedding" if id(tensor) in embeddings else "matrix" if tensor.dim() > 1 else "vector"
        add("unquantized", tensor, re.sub(r"\.\d+\.", ".*.", name), role)
    for tensor in model.buffers():
        add("buffers", tensor)
    return [
        Holding(kind=key[0], name=key[1], dtype=key[2], role=key[3], elements=elements[key], size_bytes=size)
        for key, size in sizes.items()
    ]


def _declared_settings(spec: ModelSpec) -> dict[str, Any]:
    defaults = {name: p.default for name, p in inspect.signature(BitsAndBytesConfig).parameters.items()}
    settings = defaults | (spec.quantization or {})
    if not settings["load_in_4bit"]:
        return {"bits": 8 if settings["load_in_8bit"] else None}
    keys = ("bnb_4bit_quant_type", "bnb_4bit_use_double_quant", "bnb_4bit_compute_dtype")
    return {"bits": 4} | {key: settings[key] for key in keys}


def _live_settings(quantized: list[Any]) -> dict[str, list[Any]]:
    packed = [module for module in quantized if isinstance(module, Linear4bit)]
    found: dict[str, set[Any]] = {
        "bits": {4 if isinstance(module, Linear4bit) else 8 for module in quantized} or {None},
        "bnb_4bit_quant_type": {module.weight.quant_state.quant_type for module in packed},
        "bnb_4bit_use_double_quant": {module.weight.quant_state.nested for module in packed},
        "bnb_4bit_compute_dtype": {str(module.compute_dtype).removeprefix("torch.") for module in packed},
    }
    return {key: sorted(values) for key, values in found.items() if values}


def _count_repacked(quantized: list[Any]) -> int:
    states = (getattr(module.weight, "quant_state", None) for module in quantized)
    return sum(bool(getattr(state, "packing_format_for_cpu", False)) for state in states)


@torch.no_grad()
def _workspace_bytes(quantized: list[Any], model: Any, trainer: TrainerSpec | None) -> int | None:
    """Measure the memory that the largest quantized layer needs, apart from its input and output."""
    if not quantized:
        return None
    layer = max(quantized, key=lambda module: module.in_features * module.out_features)
    tokens = worst_shape(trainer, model.config).tokens if trainer else 1024
    inputs = torch.ones(1, tokens, layer.in_features, dtype=model.dtype, device=model.device)
    layer(inputs)  # The first call also allocates cuBLAS's workspace, which should not be charged to this layer.
    if model.device.type != "cuda":
        return _host_workspace_bytes(layer, inputs)
    torch.cuda.reset_peak_memory_stats()
    at_rest, output = torch.cuda.memory_allocated(), layer(inputs)
    return int(torch.cuda.max_memory_allocated() - at_rest - output.nbytes)


def _host_workspace_bytes(layer: Any, inputs: Any) -> int:
    """Measure the workspace on a CPU, which has no peak counter.

    The profiler sees allocations even inside operators.
    """
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU], profile_memory=True) as profile:
        output = layer(inputs)
    events = (event for event in profile.profiler.kineto_results.events() if event.name() == "[memory]")
    held = accumulate(event.nbytes() for event in sorted(events, key=lambda event: event.start_ns()))
    return max(0, int(max(held, default=0) - output.nbytes))


def _upcast_bytes(model: Any, spec: ModelSpec, trainer: TrainerSpec) -> int:
    """Build the trainer, and return the bytes that it added by casting the base's parameters to wider dtypes."""
    before = [(tensor, tensor.element_size()) for tensor in model.parameters()]
    rows = synthetic_rows([8], model.config)
    with tempfile.TemporaryDirectory() as output:
        build_trainer(trainer.with_training(**BRIEF), model, padding_tokenizer(spec), rows, None, Path(output))
    return int(sum(tensor.numel() * max(0, tensor.element_size() - width) for tensor, width in before))
