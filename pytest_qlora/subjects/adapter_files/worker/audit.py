"""Read an adapter's tensors and tokenizer without loading its base.

`qlora check` runs this without bitsandbytes, so it must import nothing that trains.
"""

import dataclasses
import json
import pickle
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch
from jinja2 import TemplateError
from peft import PEFT_TYPE_TO_CONFIG_MAPPING
from safetensors import SafetensorError, safe_open
from safetensors.torch import load_file
from transformers import AutoTokenizer

from pytest_qlora.core.errors import BadInput
from pytest_qlora.core.text import excerpt
from pytest_qlora.data.adapter_files import CONFIG, WEIGHTS, base_changing_init, lora_pairs, lora_scaling
from pytest_qlora.data.adapter_folder import PICKLE
from pytest_qlora.data.base_files import has_tokenizer, weight_files
from pytest_qlora.data.fingerprint import stored_tensors
from pytest_qlora.data.model_folder import declared_stop_tokens, read_settings
from pytest_qlora.lab.worker.layout import Unbuildable, layout
from pytest_qlora.subjects.adapter_files.evidence import AdapterAuditJob, Contents, Tokens

Tensors = dict[str, Any]

_DERIVABLE = ("LORA", "IA3", "LOHA", "LOKR")
"""The methods whose tensors can be derived from the config alone. AdaLoRA is not one: it prunes during training."""
_RETIRED_KEYS = {"merge_weights"}
_SAMPLED_MODULES = 8
_CHAT = [{"role": "user", "content": "question"}, {"role": "assistant", "content": "answer"}]
_TEXTS = (
    "Hello, World! It's 2026-01-31: that'll be $1,234.50 (or 7%).",
    " a leading space,  two spaces,\ta tab\n\nand a blank line\r\n",
    "def f(x):\n    return {'key': x ** 2}  # TODO",
    "Gr\u00fc\u00dfe, cafe\u0301, \ufb01ve, \u0414\u0430, \u4f60\u597d\uff01 \U0001f600",
)
_SAMPLED_TOKENS = 4000
"""How many tokens of the base's vocabulary are decoded into extra text for comparing the two tokenizers."""


def audit(job: AdapterAuditJob) -> Contents:
    """Read the adapter's tensors, config and tokenizer, and compare them with the base's if a base is given."""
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
        "dead": [module for module, a, b in pairs if _update_is_zero(tensors[a], tensors[b])],
        "differs_from_pickle": _differs_from_pickle(folder, tensors),
    }
    kind = PEFT_TYPE_TO_CONFIG_MAPPING.get(str(config["peft_type"]))
    if kind is None:
        return Contents(**found, refused=f"it knows no method called {config['peft_type']!r}")
    known = {field.name for field in dataclasses.fields(kind)}
    found["unknown_keys"] = {key: config[key] for key in sorted(config.keys() - known - _RETIRED_KEYS)}
    base = job.base.path if job.base else None
    try:
        found["tokens"] = _read_tokenizer(folder, base, job.trust_remote_code)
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


def _unpickle(file: Path) -> Tensors:
    try:
        tensors = torch.load(file, map_location="cpu", weights_only=True)
    except pickle.UnpicklingError:
        raise BadInput(f"{file.name} is a pickle of more than tensors, or is damaged; it was not run") from None
    except Exception:
        raise BadInput(f"{file.name} is cut short or is not a PyTorch file") from None
    if not (isinstance(tensors, dict) and all(isinstance(k, str) and torch.is_tensor(v) for k, v in tensors.items())):
        raise BadInput(f"{file.name} is not a dictionary of tensors")
    return tensors


def _differs_from_pickle(folder: Path, tensors: Tensors) -> bool:
    """Return whether the folder also has a pickled weight file with different tensors."""
    if not ((folder / WEIGHTS).is_file() and (folder / PICKLE).is_file()):
        return False
    try:
        other = _unpickle(folder / PICKLE)
    except BadInput:  # PEFT ignores the pickle when there is a safetensors file.
        return False
    return other.keys() != tensors.keys() or not all(
        other[key].shape == tensor.shape and torch.allclose(other[key].float(), tensor.float(), 2**-7, 1e-7, True)
        for key, tensor in tensors.items()
    )


def _update_is_zero(a: Any, b: Any) -> bool:
    if not (a.any() and b.any()):
        return True
    if a.dim() != 2 or b.dim() != 2 or a.shape[0] != b.shape[1]:
        return False
    a, b = a.double(), b.double()
    # This is the squared norm of B @ A, without computing that product.
    return bool(((a @ a.T) * (b.T @ b)).sum() <= 0)


def _already_in_base(config: dict[str, Any], tensors: Tensors, base: Path) -> bool | None:
    """Return whether the base's weights already contain the update, or None if that cannot be tested.

    PiSSA starts from the base's largest singular directions. Within those directions, its update equals the base's
    weight.
    """
    explained = total = 0.0
    with suppress(BadInput, OSError, SafetensorError):
        for weight, a, b in _sample_weights(config, tensors, base):
            (left, b_core), (right, a_core) = torch.linalg.qr(b), torch.linalg.qr(a.T)
            update = b_core @ a_core.T
            total += float(update.square().sum())
            explained += float(update.square().sum() - (left.T @ weight @ right - update).square().sum())
    return explained > total / 2 if total else None


def _sample_weights(config: dict[str, Any], tensors: Tensors, base: Path) -> Iterator[tuple[Any, Any, Any]]:
    """Yield a few of the smallest adapted weights of the base, each with its A and its scaled B."""
    stored = {tensor.name: tensor for file in weight_files(base) for tensor in stored_tensors(file)}
    matches = [
        (weight, module, a, b)
        for module, a, b in lora_pairs(tensors)
        if (weight := stored.get(module.removeprefix("base_model.model.") + ".weight")) and ".lora_A" in a
    ]
    if len(matches) < _SAMPLED_MODULES // 2:  # One or two modules could match by chance.
        return
    for weight, module, a, b in sorted(matches, key=lambda match: match[0].size)[:_SAMPLED_MODULES]:
        with safe_open(weight.file, "pt") as file:
            values = file.get_tensor(weight.name).float()
        values = values.T if config.get("fan_in_fan_out") and values.dim() == 2 else values
        if values.shape == (tensors[b].shape[0], tensors[a].shape[-1]) and tensors[a].dim() == 2:
            yield values, tensors[a].float(), tensors[b].float() * lora_scaling(config, module)


def _read_tokenizer(adapter: Path, base: Path | None, trust_remote_code: bool) -> Tokens | None:
    """Describe the tokenizer that would serve the adapter. Return None if neither folder has one."""
    own, theirs = (
        AutoTokenizer.from_pretrained(folder, trust_remote_code=trust_remote_code)
        if folder and has_tokenizer(folder)
        else None
        for folder in (adapter, base)
    )
    serving = theirs if own is None else own
    if serving is None:
        return None
    vocabulary, before = serving.get_vocab(), {} if theirs is None else theirs.get_vocab()
    stops = {*declared_stop_tokens(adapter), *declared_stop_tokens(base)} if base else set()
    unstopped = _unstopped_end_tokens(serving, stops)
    template = None
    if theirs is not None:
        dropped = theirs.chat_template and not serving.chat_template
        template = "same" if serving.chat_template == theirs.chat_template else "dropped" if dropped else "changed"
    return Tokens(
        own=own is not None,
        size=max(vocabulary.values()) + 1,
        base_size=max(before.values()) + 1 if before else None,
        moved=sorted(token for token, at in vocabulary.items() if before.get(token, at) != at),
        template=template,
        unstopped=unstopped,
        inherited=theirs is not None and _unstopped_end_tokens(theirs, stops) == unstopped,
        **(_tokenizer_differences(own, theirs) if own is not None and theirs is not None else {}),
    )


def _tokenizer_differences(own: Any, base: Any) -> dict[str, Any]:
    """Return the fields of `Tokens` that compare the adapter's own tokenizer with the base's."""
    known, ours = base.get_vocab(), own.get_vocab()
    added = sorted(ours.keys() - known.keys(), key=ours.get)
    ordinary = sorted(set(known.values()) - base.added_tokens_decoder.keys())
    sample = ordinary[:: max(1, len(ordinary) // _SAMPLED_TOKENS)]
    # The tokenizer class that the base's config selects may add an unknown or pad token that is not in its files.
    spare = {base.unk_token, base.pad_token} - {base.eos_token} - ours.keys()
    special = [token for token in base.get_added_vocab() if token not in spare]
    texts = [*_TEXTS, *special, *(base.decode(sample[at : at + 8]) for at in range(0, len(sample), 8))]
    differences = (_text_difference(own, base, text) for text in texts if not any(token in text for token in added))
    steps, theirs = _tokenizer_parts(own), _tokenizer_parts(base)
    return {
        "added": [token for token in added if token != own.pad_token or token == own.eos_token],
        "reads_otherwise": next(filter(None, differences), None),
        "other_parts": [name for name in steps if steps[name] != theirs.get(name, steps[name])],
    }


def _text_difference(own: Any, base: Any, text: str) -> str | None:
    """Describe how the two tokenizers encode or decode `text` differently. Return None if they agree."""
    ours, theirs = (side(text, add_special_tokens=False, verbose=False)["input_ids"] for side in (own, base))
    if ours != theirs:
        return f"it splits {excerpt(text, 40)} into different tokens"
    written = [side.decode(ours, clean_up_tokenization_spaces=False) for side in (own, base)]
    return f"it writes {excerpt(written[1], 40)} as {excerpt(written[0], 40)}" if len(set(written)) > 1 else None


def _tokenizer_parts(tokenizer: Any) -> dict[str, Any]:
    """Return the parts of the loaded tokenizer. Files that only differ in how they were saved give equal parts."""
    core = getattr(tokenizer, "backend_tokenizer", None)
    steps = json.loads(core.to_str()) if core else {}
    parts = {name: steps[name] for name in ("normalizer", "pre_tokenizer", "decoder") if name in steps}
    parts |= {"merges": steps["model"].get("merges")} if core else {}
    around = tokenizer("")["input_ids"]
    return parts | {"tokens around a text": around, "bos_token": tokenizer.bos_token, "eos_token": tokenizer.eos_token}


def _unstopped_end_tokens(tokenizer: Any, stops: set[int]) -> dict[str, int]:
    """Return the tokens that end an answer in training but do not stop generation.

    These are the EOS token and the template's closing token.
    """
    if not stops:
        return {}
    closing = _closing_tokens(tokenizer)
    ends = {tokenizer.eos_token_id} - {None}
    if closing and stops.isdisjoint(closing):
        ends.add(closing[0])
    return {str(tokenizer.convert_ids_to_tokens(token)): token for token in sorted(ends - stops)}


def _closing_tokens(tokenizer: Any) -> list[int]:
    """Return the special tokens that the chat template writes after an answer."""
    if tokenizer.chat_template:
        with suppress(TemplateError, ValueError, TypeError):
            after = tokenizer.apply_chat_template(_CHAT, tokenize=False).rpartition("answer")[2]
            special = tokenizer.added_tokens_decoder.keys() - {tokenizer.unk_token_id} | {tokenizer.eos_token_id}
            return [token for token in tokenizer(after, add_special_tokens=False)["input_ids"] if token in special]
    return []
