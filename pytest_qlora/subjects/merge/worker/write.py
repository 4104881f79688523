"""Write a merged model so that only its weights differ from its base's files."""

import json
import shutil
import stat
import zlib
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
from huggingface_hub import split_torch_state_dict_into_shards
from safetensors import safe_open
from safetensors.torch import save_file
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import WeightConverter, WeightRenaming, rename_source_key, revert_weight_conversion

from pytest_qlora.data.base_files import INDEX, has_tokenizer, side_files, tokenizer_files, weight_files
from pytest_qlora.data.fingerprint import StoredTensor, stored_tensors
from pytest_qlora.data.model_folder import (
    chat_template_of,
    declared_stop_tokens,
    is_stored_quantized,
    read_settings,
    unjudged_settings,
)
from pytest_qlora.lab.worker.load import load_tokenizer
from pytest_qlora.subjects.merge.evidence import MergeJob

_SHARD_BYTES = 2 * 10**9
_SAFETENSORS_DTYPES = {"bfloat16": "BF16", "float16": "F16", "float32": "F32"}
_DTYPE_KEYS = ("dtype", "torch_dtype")


@dataclass
class Stored:
    """A folder's stored tensors, grouped by their role in the model."""

    parameters: dict[str, list[StoredTensor]] = field(default_factory=dict)
    """The tensors of each parameter, by its name in the model. A fused expert parameter has several."""
    attached: dict[str, list[StoredTensor]] = field(default_factory=dict)
    """Each module's tensors that are not parameters: quantization state, or a buffer that is now computed."""
    extra: list[StoredTensor] = field(default_factory=list)
    """Tensors of parts that the model class lacks but a server may use, such as a multi-token prediction head."""


class FolderWriter:
    """Writes the merged folder. Create it before attaching the adapter, so that it can tell what the merge changed."""

    def __init__(self, job: MergeJob, model: Any, stored_dtype: str, dtype: str) -> None:
        self._job, self._model, self._base = job, model, job.model.folder.path
        self._stored_dtype, self._dtype = stored_dtype, dtype
        self._stored, self._config = read_stored(model, self._base), model.config.to_dict()
        self._prequantized = is_stored_quantized(self._base)
        # Loading has rounded these tensors, by quantizing or casting. Unless the adapter changes them, they are copied
        # from the base's files.
        rounded = non_language_tensors(model) if job.into != "quantized" else set()
        rounded |= {name for name, parts in self._stored.parameters.items() if self._has_own_dtype(parts[0])}
        state = model.state_dict()
        self._checksums = {name: _checksum(state[name]) for name in rounded if not self._prequantized}

    def _has_own_dtype(self, tensor: StoredTensor) -> bool:
        """Return whether the base stores this vector, such as a norm's weight, in a different dtype from the rest."""
        return (
            self._stored_dtype in _SAFETENSORS_DTYPES
            and tensor.dtype != _SAFETENSORS_DTYPES[self._stored_dtype]
            and len(tensor.shape) < 2
        )

    def write(self, folder: Path) -> None:
        _save_in_shards(self._tensors(), folder)
        for name, source in self._copied_files().items():
            (folder / name).parent.mkdir(exist_ok=True)
            shutil.copyfile(source, folder / name)
        for name, settings in (
            ("config.json", self._edited_config()),
            ("generation_config.json", self._generation_config()),
        ):
            if settings == read_settings(self._base / name) and settings:
                shutil.copyfile(self._base / name, folder / name)
            else:
                (folder / name).write_text(json.dumps(settings, indent=2) + "\n")
        for file in filter(Path.is_file, folder.rglob("*")):
            file.chmod(self._mode_of(file.relative_to(folder)))

    def _mode_of(self, name: Path) -> int:
        """Return the permissions of the base's matching file.

        safetensors makes every file private, so a server running as another user could not read it. If the base's file
        has that mode, the mode of its config.json is used instead.
        """
        like = weight_files(self._base)[0] if name.suffix == ".safetensors" else self._base / name
        modes = [stat.S_IMODE(file.stat().st_mode) for file in (like, self._base / "config.json") if file.is_file()]
        return modes[-1] if modes[0] == 0o600 else modes[0]

    def _tensors(self) -> dict[str, Any]:
        """Return the tensors to save, under the names that the base's files use."""
        model, stored = self._model, self._stored
        state = _without_new_ties(model.state_dict(), set(stored.parameters))
        same = [name for name, before in self._checksums.items() if name in state and _checksum(state[name]) == before]
        kept = [tensor for name in same for tensor in stored.parameters.get(name, ())] + stored.extra
        if not self._prequantized:
            kept += [tensor for tensors in stored.attached.values() for tensor in tensors]
        changed = {name: value for name, value in state.items() if name not in same or name not in stored.parameters}
        names, prefix = {t.name for parts in stored.parameters.values() for t in parts}, f"{model.base_model_prefix}."
        written = {
            name.removeprefix(prefix) if name not in names and name.removeprefix(prefix) in names else name: value
            for name, value in revert_weight_conversion(model, changed).items()
        }
        return dict(map(self._read, kept)) | written

    def _read(self, tensor: StoredTensor) -> tuple[str, Any]:
        with safe_open(tensor.file, "pt") as file:
            value = file.get_tensor(tensor.name)
        usual = tensor.dtype == _SAFETENSORS_DTYPES.get(self._stored_dtype)
        return tensor.name, value.to(getattr(torch, self._dtype)) if usual else value

    def _edited_config(self) -> dict[str, Any]:
        """Edit the base's own config.json, because transformers would write keys that older loaders ignore."""
        config, now = read_settings(self._base / "config.json"), self._model.config.to_dict()
        for path, value in _changes(self._config, now):
            table = config
            for key in path[:-1]:
                table = table.setdefault(key, {})
            table[path[-1]] = value
        if self._dtype != self._stored_dtype:
            for table in (config, *(part for part in config.values() if isinstance(part, dict))):
                keys = [key for key in _DTYPE_KEYS if key in table] or _DTYPE_KEYS * (table is config)
                table |= dict.fromkeys(keys, self._dtype)
        if self._job.into != "quantized":
            config.pop("quantization_config", None)
        elif not self._prequantized:
            config["quantization_config"] = now["quantization_config"]
        return config

    def _generation_config(self) -> dict[str, Any]:
        """Return the base's generation config without unjudged settings, and with the adapter's stop tokens."""
        adapter = self._job.adapter.path
        settings = read_settings(self._base / "generation_config.json") or self._model.generation_config.to_diff_dict()
        settings = {key: value for key, value in settings.items() if key not in unjudged_settings(self._base)}
        stops = {*declared_stop_tokens(self._base), *declared_stop_tokens(adapter)}
        if has_tokenizer(adapter) or has_tokenizer(self._base):
            stops |= {load_tokenizer(self._job.model, adapter).eos_token_id} - {None}
        if stops != set(declared_stop_tokens(self._base)):
            # With this key, transformers would prefer config.json's stop token.
            settings.pop("_from_model_config", None)
            settings["eos_token_id"] = sorted(stops)
        return settings

    def _copied_files(self) -> dict[str, Path]:
        base, adapter = self._base, self._job.adapter.path
        copied = {name: base / name for name in (*side_files(base), *tokenizer_files(base))}
        if has_tokenizer(adapter) and not self._tokenizes_like_the_base():
            named = {name: file for name, file in copied.items() if "/" in name or name in side_files(base)}
            return named | {name: adapter / name for name in tokenizer_files(adapter)}
        return copied

    def _tokenizes_like_the_base(self) -> bool:
        """Compare the loaded tokenizers. Their files may differ only because a trainer saved them in a newer format."""

        def behaviour(folder: Path) -> object:
            tokenizer = load_tokenizer(self._job.model, folder)
            core = getattr(tokenizer, "backend_tokenizer", None)
            steps = json.loads(core.to_str()) | {"padding": None, "truncation": None} if core else tokenizer.get_vocab()
            return steps, tokenizer.eos_token, tokenizer.bos_token, chat_template_of(folder)

        return has_tokenizer(self._base) and behaviour(self._base) == behaviour(self._job.adapter.path)


def read_stored(model: Any, folder: Path) -> Stored:
    """Group the folder's tensors, using file headers and transformers' own renamings. The model needs no weights."""
    transforms = get_model_conversion_mapping(model)
    renamings, converters = (
        [t for t in transforms if isinstance(t, kind)] for kind in (WeightRenaming, WeightConverter)
    )
    own, prefix, found = model.state_dict(), model.base_model_prefix, Stored()
    modules = {name for name, _ in model.named_modules()} - {""}
    for tensor in (tensor for file in weight_files(folder) for tensor in stored_tensors(file)):
        renamed = rename_source_key(tensor.name, renamings, converters, prefix, own)[0]
        name = next((name for name in (renamed, tensor.name) if name in own), None)
        module = renamed.partition(".weight.")[0] if ".weight." in renamed else renamed.rpartition(".")[0]
        module = module if module in modules else f"{prefix}.{module}"
        if name and ".weight." not in tensor.name:
            found.parameters.setdefault(name, []).append(tensor)
        elif module in modules or renamed.endswith(".inv_freq"):
            found.attached.setdefault(module, []).append(tensor)
        else:
            found.extra.append(tensor)
    return found


def non_language_tensors(model: Any) -> set[str]:
    """Return the names of tensors outside the language model, such as those of a vision tower or a projector."""
    if model.config.get_text_config() is model.config:
        return set()
    parts = (model.get_decoder(), model.get_output_embeddings())
    within = tuple(f"{name}." for name, module in model.named_modules() if any(module is part for part in parts))
    return set() if "." in within else {name for name in model.state_dict() if not name.startswith(within)}


def _save_in_shards(tensors: dict[str, Any], folder: Path) -> None:
    """Save the tensors and their index. huggingface_hub's saver refuses experts that are slices of one fused tensor."""
    split = split_torch_state_dict_into_shards(tensors, max_shard_size=_SHARD_BYTES)

    def save(file: str, names: list[str]) -> None:
        save_file({name: tensors.pop(name).contiguous() for name in names}, folder / file, {"format": "pt"})

    # Saving copies a tensor that is a view or is on a GPU. Shards are then saved one at a time, to limit memory.
    in_place = all(tensor.is_cpu and tensor.is_contiguous() for tensor in tensors.values())
    with ThreadPoolExecutor(8 if in_place else 1) as pool:
        list(pool.map(save, *zip(*split.filename_to_tensors.items(), strict=True)))
    if split.is_sharded:
        index = {"metadata": split.metadata, "weight_map": split.tensor_to_filename}
        (folder / INDEX).write_text(json.dumps(index, indent=2, sort_keys=True) + "\n")


def _checksum(tensor: Any) -> int:
    return zlib.crc32(tensor.detach().cpu().contiguous().flatten().view(torch.uint8).numpy())


def _without_new_ties(state: dict[str, Any], stored: set[str]) -> dict[str, Any]:
    """Of each group of tied tensors, keep the ones that the base stores, or else the first."""
    by_place: dict[object, list[str]] = {}
    for name, value in state.items():
        by_place.setdefault((value.data_ptr(), value.shape) if value.numel() else name, []).append(name)
    groups = ([name for name in names if name in stored] or names[:1] for names in by_place.values())
    return {name: state[name].clone() if at else state[name] for names in groups for at, name in enumerate(names)}


def _changes(before: dict[str, Any], after: dict[str, Any], path: tuple[str, ...] = ()) -> Iterator[tuple[Any, Any]]:
    """Yield the path and new value of each changed config key, apart from the dtype."""
    for key, value in after.items():
        if isinstance(value, dict) and isinstance(before.get(key), dict):
            yield from _changes(before[key], value, (*path, key))
        elif value != before.get(key) and key not in _DTYPE_KEYS:
            yield (*path, key), value
