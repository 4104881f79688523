"""An adapter's tensors, read from its file with no base loaded."""

import dataclasses
import pickle
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch
from peft import PEFT_TYPE_TO_CONFIG_MAPPING
from safetensors import SafetensorError, safe_open
from safetensors.torch import load_file

from pytest_qlora.core.errors import BadInput
from pytest_qlora.core.evidence.adapter_files import Contents
from pytest_qlora.core.jobs.audit import AdapterAuditJob, ClassJob, FittingClass
from pytest_qlora.data.adapter_files import CONFIG, WEIGHTS, base_changing_init, lora_pairs, lora_scaling
from pytest_qlora.data.adapter_folder import PICKLE
from pytest_qlora.data.base_files import weight_files
from pytest_qlora.data.fingerprint import stored_tensors
from pytest_qlora.data.model_folder import read_settings
from pytest_qlora.worker.audit_layout import Unbuildable, layout
from pytest_qlora.worker.audit_tokens import tokens
from pytest_qlora.worker.classes import text_classes
from pytest_qlora.worker.load import load_config

Tensors = dict[str, Any]

_DERIVABLE = ("LORA", "IA3", "LOHA", "LOKR")
"""Methods whose tensors follow from the config alone. AdaLoRA, for one, prunes its own while it trains."""
_RETIRED_KEYS = {"merge_weights"}
_SAMPLED_MODULES = 8


def audit(job: AdapterAuditJob) -> Contents:
    folder = job.adapter.path
    config = read_settings(folder / CONFIG)
    try:
        tensors = load_file(folder / WEIGHTS) if (folder / WEIGHTS).is_file() else _unpickle(folder / PICKLE)
    except (SafetensorError, BadInput) as error:
        return Contents(unreadable=str(error))
    pairs = list(lora_pairs(tensors))
    found: dict[str, Any] = {
        "tensors": len(tensors),
        "parameters": sum(tensor.numel() for tensor in tensors.values()),
        "not_finite": sorted(key for key, tensor in tensors.items() if not tensor.float().isfinite().all()),
        "modules": len(pairs),
        "dead": [module for module, a, b in pairs if _is_zero(tensors[a], tensors[b])],
        "differs_from_pickle": _differs_from_pickle(folder, tensors),
    }
    kind = PEFT_TYPE_TO_CONFIG_MAPPING.get(str(config["peft_type"]))
    if kind is None:
        return Contents(**found, refused=f"it knows no method called {config['peft_type']!r}")
    known = {field.name for field in dataclasses.fields(kind)}
    found["unknown_keys"] = {key: config[key] for key in sorted(config.keys() - known - _RETIRED_KEYS)}
    base = job.base.path if job.base else None
    try:
        found["tokens"] = tokens(folder, base, job.trust_remote_code)
    except Exception as error:  # The tokenizers library raises plain Exceptions.
        found["tokenizer_error"] = " ".join(str(error).split())[:200]
    if base and config["peft_type"] in _DERIVABLE:
        try:
            settings = {key: value for key, value in config.items() if key in known}
            found["layout"] = layout(kind, settings, tensors, base, job.trust_remote_code)
        except Unbuildable as error:
            found["refused"] = str(error)
        if "layout" in found and not (found["not_finite"] or found["layout"].misshapen or base_changing_init(config)):
            found["already_in_base"] = _already_in_base(config, tensors, base)
    return Contents(**found)


def fitting_class(job: ClassJob) -> FittingClass:
    config, folder = load_config(job.model), job.adapter.path
    settings = read_settings(folder / CONFIG)
    kind = PEFT_TYPE_TO_CONFIG_MAPPING.get(str(settings.get("peft_type")))
    if kind and (others := [kind.__name__ for kind in text_classes(config)]):
        known = {field.name: settings[field.name] for field in dataclasses.fields(kind) if field.name in settings}
        with suppress(Unbuildable):  # Loading it will say why.
            found = layout(kind, known, load_file(folder / WEIGHTS), job.model.folder.path, job.model.trust_remote_code)
            if found.architecture in others:
                return FittingClass(name=found.architecture)
    return FittingClass(name=None)


def _unpickle(file: Path) -> Tensors:
    try:
        tensors = torch.load(file, map_location="cpu", weights_only=True)
    except pickle.UnpicklingError:
        raise BadInput(f"{file.name} is a pickle of more than tensors, or a damaged one; it was not run") from None
    except Exception:
        raise BadInput(f"{file.name} is cut short or is no PyTorch file") from None
    if not (isinstance(tensors, dict) and all(isinstance(k, str) and torch.is_tensor(v) for k, v in tensors.items())):
        raise BadInput(f"{file.name} is not a dictionary of tensors")
    return tensors


def _differs_from_pickle(folder: Path, tensors: Tensors) -> bool:
    if not ((folder / WEIGHTS).is_file() and (folder / PICKLE).is_file()):
        return False
    try:
        other = _unpickle(folder / PICKLE)
    except BadInput:  # PEFT never opens it.
        return False
    return other.keys() != tensors.keys() or not all(
        other[key].shape == tensor.shape and torch.allclose(other[key].float(), tensor.float(), 2**-7, 1e-7, True)
        for key, tensor in tensors.items()
    )


def _is_zero(a: Any, b: Any) -> bool:
    if not (a.any() and b.any()):
        return True
    if a.dim() != 2 or b.dim() != 2 or a.shape[0] != b.shape[1]:
        return False
    a, b = a.double(), b.double()
    return bool(((a @ a.T) * (b.T @ b)).sum() <= 0)  # The squared norm of B @ A, without forming that.


def _already_in_base(config: dict[str, Any], tensors: Tensors, base: Path) -> bool | None:
    """PiSSA starts from the base's largest singular directions, so within them the update is the base's own weight."""
    explained = total = 0.0
    with suppress(BadInput, OSError, SafetensorError):
        for weight, a, b in _sampled(config, tensors, base):
            (left, b_core), (right, a_core) = torch.linalg.qr(b), torch.linalg.qr(a.T)
            update = b_core @ a_core.T
            total += float(update.square().sum())
            explained += float(update.square().sum() - (left.T @ weight @ right - update).square().sum())
    return explained > total / 2 if total else None


def _sampled(config: dict[str, Any], tensors: Tensors, base: Path) -> Iterator[tuple[Any, Any, Any]]:
    """A few of the smallest adapted weights, each with its A and its scaled B."""
    stored = {tensor.name: tensor for file in weight_files(base) for tensor in stored_tensors(file)}
    matches = [
        (weight, module, a, b)
        for module, a, b in lora_pairs(tensors)
        if (weight := stored.get(module.removeprefix("base_model.model.") + ".weight")) and ".lora_A" in a
    ]
    if len(matches) < _SAMPLED_MODULES // 2:  # One or two could agree by chance.
        return
    for weight, module, a, b in sorted(matches, key=lambda match: match[0].size)[:_SAMPLED_MODULES]:
        with safe_open(weight.file, "pt") as file:
            values = file.get_tensor(weight.name).float()
        values = values.T if config.get("fan_in_fan_out") and values.dim() == 2 else values
        if values.shape == (tensors[b].shape[0], tensors[a].shape[-1]) and tensors[a].dim() == 2:
            yield values, tensors[a].float(), tensors[b].float() * lora_scaling(config, module)
