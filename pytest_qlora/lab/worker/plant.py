"""Planting a fault in a copy of an adapter's files."""

import copy
import json
import math
import shutil
from collections.abc import Callable
from dataclasses import fields
from typing import Any

import torch
from peft import LoraConfig
from peft.tuners.lora import LoraLayer
from safetensors.torch import load_file, save_file

from pytest_qlora.data.adapter_files import CONFIG, WEIGHTS, lora_pairs, lora_rank, lora_scaling, read_adapter
from pytest_qlora.lab.evidence import Padding, Planted, PlantJob
from pytest_qlora.lab.jobs import ModelSpec
from pytest_qlora.lab.worker.load import weightless_adapted_model

Tensors = dict[str, Any]
Config = dict[str, Any]

_SCRAMBLE_GAIN = 4.0
"""A scrambled module's output relative to its input: enough to drown the base's output, too little to overflow."""


def plant(job: PlantJob) -> Planted:
    adapter = read_adapter(job.adapter.path)
    config, tensors = dict(adapter.config), load_file(adapter.path / WEIGHTS)
    if job.padding:
        _pad(tensors, config, job.padding)
    else:
        _CHANGES[job.change](tensors, config)
    with job.building() as folder:
        for name in adapter.files.keys() - {CONFIG, WEIGHTS}:
            (folder / name).parent.mkdir(exist_ok=True)
            shutil.copyfile(adapter.path / name, folder / name)
        save_file(tensors, folder / WEIGHTS, metadata={"format": "pt"})
        (folder / CONFIG).write_text(json.dumps(config, indent=2))
    return Planted(tensors=len(tensors))


def _keep_plain_lora(tensors: Tensors, config: Config) -> None:
    """Remove all but LoRA's A and B. What saved modules, biases or DoRA have learnt would survive a change to B."""
    kept = {key for _, a, b in lora_pairs(tensors) for key in (a, b)}
    for key in tensors.keys() - kept:
        del tensors[key]
    config.update(use_dora=False, modules_to_save=None, bias="none", lora_bias=False, trainable_token_indices=None)
    config.update(init_lora_weights=True, loftq_config={}, ensure_weight_tying=False)


def _zero(tensors: Tensors, config: Config) -> None:
    _keep_plain_lora(tensors, config)
    for _, a, b in lora_pairs(tensors):
        tensors[a], tensors[b] = torch.zeros_like(tensors[a]), torch.zeros_like(tensors[b])


def _scramble(tensors: Tensors, config: Config) -> None:
    _keep_plain_lora(tensors, config)
    generator = torch.Generator().manual_seed(0)
    for module, a, b in lora_pairs(tensors):
        rank, gain = lora_rank(config, module), _SCRAMBLE_GAIN / (lora_scaling(config, module) or 1)
        tensors[a] = torch.randn(tensors[a].shape, generator=generator) / math.sqrt(tensors[a].shape[1])
        tensors[b] = torch.randn(tensors[b].shape, generator=generator) * gain / math.sqrt(rank)


def _pad(tensors: Tensors, config: Config, padding: Padding) -> None:
    """Pad A and B with zeros to a higher rank, and rescale B so that the update stays the same."""
    before = _layers(padding.model, config)
    config["r"] = padding.rank
    after = _layers(padding.model, config)
    for module, a, b in lora_pairs(tensors):
        (old, old_scaling), (new, new_scaling) = before[module], after[module]
        # Fused experts stack their ranks in one matrix: A is ordered by expert, and B by rank.
        experts = tensors[a].shape[0] // old
        padded_a = torch.nn.functional.pad(tensors[a].reshape(experts, old, -1), (0, 0, 0, new - old))
        tensors[a] = padded_a.reshape(experts * new, -1)
        tensors[b] = torch.nn.functional.pad(tensors[b].float() * old_scaling / new_scaling, (0, experts * (new - old)))


def _layers(base: ModelSpec, config: Config) -> dict[str, tuple[int, float]]:
    """Return each module's rank and scaling, as PEFT resolves them.

    The tensor names are not enough: a pattern can name a fused expert's parameter, which those names leave out.
    """
    settings = {field.name: config[field.name] for field in fields(LoraConfig) if field.name in config}
    model = weightless_adapted_model(base, copy.deepcopy(settings) | {"init_lora_weights": True})
    layers = ((name, module) for name, module in model.named_modules() if isinstance(module, LoraLayer))
    return {name: (layer.r["default"], layer.scaling["default"]) for name, layer in layers}


def _rename(tensors: Tensors, config: Config) -> None:
    """Prefix every tensor's name, as saving a model after `torch.compile` does."""
    for key in list(tensors):
        tensors[f"_orig_mod.{key}"] = tensors.pop(key)


def _poison(tensors: Tensors, config: Config) -> None:
    """Set one weight to NaN."""
    for key in sorted(key for key, tensor in tensors.items() if tensor.is_floating_point() and tensor.numel())[-1:]:
        tensors[key].view(-1)[-1] = math.nan


def _misstate(tensors: Tensors, config: Config) -> None:
    """Make the config claim twice the real rank."""
    config["r"] = 2 * config.get("r", 8)
    config["rank_pattern"] = {name: 2 * rank for name, rank in (config.get("rank_pattern") or {}).items()}


_CHANGES: dict[str, Callable[[Tensors, Config], None]] = {
    "zero": _zero,
    "plain": _keep_plain_lora,
    "scramble": _scramble,
    "rename": _rename,
    "poison": _poison,
    "misstate": _misstate,
}
