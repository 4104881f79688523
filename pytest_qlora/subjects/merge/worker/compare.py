"""Compare a merged folder with its base, reading only their small files and the headers of their weights."""

import math
import re
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from pytest_qlora.core.errors import BadInput
from pytest_qlora.data.base_files import INDEX, side_files, tokenizer_files, weight_files
from pytest_qlora.data.fingerprint import StoredTensor, stored_tensors
from pytest_qlora.data.model_folder import is_stored_quantized, read_settings, unjudged_settings
from pytest_qlora.lab.worker.attach import embedding_and_head_names
from pytest_qlora.lab.worker.load import load_config, weightless_model
from pytest_qlora.subjects.merge.evidence import CompareFolderJob, Differences
from pytest_qlora.subjects.merge.worker.write import Stored, non_language_tensors, read_stored

_FREE_TO_CHANGE = re.compile(
    r"_.*|(torch_)?dtype|transformers_version|quantization_config|use_cache|(pad|bos|eos)_token_id|vocab_size.*"
    r"|tie_word_embeddings|.*(dropout|pdrop).*|initializer_range|output_.*|return_dict|auto_map|pretraining_tp"
    r"|id2label|label2id|router_aux_loss_coef|gradient_checkpointing|task_specific_params"
)
"""Config keys that a merge may change, or that no answer depends on. Logits and stop tokens are checked separately."""
_FLOATS = ("BF16", "F16", "F32", "F64")


def compare_folder(job: CompareFolderJob) -> Differences:
    base, folder = job.base.folder.path, job.merged.folder.path
    try:
        ours, theirs = load_config(job.base), load_config(job.merged)
    except (ValueError, OSError, KeyError) as error:
        raise BadInput(f"transformers cannot read the merged folder's config.json: {error}") from None
    model = weightless_model(ours, None, job.base.trust_remote_code)
    before, after = read_stored(model, base), read_stored(model, folder)
    tensors = [tensor for file in weight_files(folder) for tensor in stored_tensors(file)]
    unpacked = all(tensor.dtype in _FLOATS and "_scale" not in tensor.name for tensor in tensors)
    packed = is_stored_quantized(base) or (is_stored_quantized(folder) and not unpacked)
    same_kind = type(ours) is type(theirs)
    missing, resized = _missing_and_resized(model, before, after, packed, (ours, theirs))
    wanted = [*side_files(base), *(name for name in tokenizer_files(base) if "/" in name)]
    return Differences(
        settings=dict(_changed_settings(ours, theirs)),
        moved_keys=_moved_keys(read_settings(base / "config.json"), read_settings(folder / "config.json")) * same_kind,
        stale_quantization=is_stored_quantized(folder) and unpacked,
        missing_parameters=missing,
        missing_extras=sorted({_module(t) for t in before.extra} - {_module(t) for t in tensors}),
        resized=resized,
        unmerged=sorted(t.name for t in tensors if re.search(r"\.(lora_[AB]|base_layer)\.", t.name)),
        other_weights=_other_weights(folder, tensors),
        missing_files=[name for name in wanted if not (folder / name).is_file()],
        unjudged_settings=unjudged_settings(folder),
        dropped_settings=sorted(unjudged_settings(base).keys() - unjudged_settings(folder).keys()),
    )


def _module(tensor: StoredTensor) -> str:
    """Return the name of the module that a stored tensor belongs to."""
    return re.sub(r"\.(weight\..*|[^.]*)$", "", tensor.name)


def _changed_settings(base: Any, merged: Any, path: str = "") -> Iterator[tuple[str, tuple[Any, Any]]]:
    """Yield the settings that differ.

    Parsed configs are compared, so a moved key or an explicit default is no change.
    """
    if not path and base.architectures and merged.architectures != base.architectures:
        yield "architectures", (base.architectures, merged.architectures)
    if type(base) is not type(merged):
        yield f"{path}model_type", (base.model_type, merged.model_type)
        return
    before, after = base.to_dict(), merged.to_dict()
    for key in sorted(before.keys() & after.keys() - {"architectures"}):
        if key in base.sub_configs and before[key] and after[key]:
            yield from _changed_settings(getattr(base, key), getattr(merged, key), f"{path}{key}.")
        elif before[key] != after[key] and not _FREE_TO_CHANGE.fullmatch(key):
            yield f"{path}{key}", (before[key], after[key])


def _moved_keys(base: dict[str, Any], merged: dict[str, Any]) -> list[str]:
    """Return the base's RoPE keys that the merged config lacks.

    transformers 5 moves them into `rope_parameters`, where transformers 4 does not look.
    """
    tables = [(base, merged), (base.get("text_config") or {}, merged.get("text_config") or {})]
    return [key for old, new in tables for key in old if "rope" in key and old[key] and key not in new]


def _missing_and_resized(
    model: Any, before: Stored, after: Stored, packed: bool, configs: Any
) -> tuple[list[str], list[str]]:
    """Return the base's parameters that the folder lacks, and the parameters whose size differs."""
    # Each quantizer has its own names and shapes, so only whole parts, such as a vision tower, can be checked.
    if packed:
        present = {name.rpartition(".")[0] for name in after.parameters} | after.attached.keys()
        parts = non_language_tensors(model) & before.parameters.keys()
        return sorted(name for name in parts if name.rpartition(".")[0] not in present), []
    end_prefixes = tuple(f"{name}." for name in embedding_and_head_names(model))
    missing = before.parameters.keys() - after.parameters.keys()
    if any(name.startswith(end_prefixes) for name in after.parameters) and getattr(
        configs[1], "tie_word_embeddings", False
    ):
        missing = {name for name in missing if not name.startswith(end_prefixes)}
    grown = len({config.get_text_config().vocab_size for config in configs}) > 1
    shared = sorted(before.parameters.keys() & after.parameters.keys())
    sized = [name for name in shared if not (grown and (name.startswith(end_prefixes) or "embed" in name))]
    return sorted(missing), [name for name in sized if _size(before, name) != _size(after, name)]


def _size(stored: Stored, name: str) -> int:
    return sum(math.prod(tensor.shape) for tensor in stored.parameters[name])


def _other_weights(folder: Path, tensors: list[StoredTensor]) -> list[str]:
    """Return weight files that transformers ignores or that repeat a tensor. Another loader may use them."""
    loaded, times = {file.name for file in weight_files(folder)}, Counter(tensor.name for tensor in tensors)
    indexed = set(read_settings(folder / INDEX).get("weight_map", {}).values())
    found = {file.name for pattern in ("*.safetensors", "pytorch_model*.bin") for file in folder.glob(pattern)}
    others = {name for name in found - loaded if not name.startswith("adapter_model")}
    others |= {INDEX} if indexed - loaded else set()
    return sorted(others | {tensor.file.name for tensor in tensors if times[tensor.name] > 1})
