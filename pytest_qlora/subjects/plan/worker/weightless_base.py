"""Loads a base through `from_pretrained` from its config alone, without its weight files."""

import re
import shutil
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from transformers.core_model_loading import revert_weight_conversion

from pytest_qlora.core.errors import BadInput
from pytest_qlora.core.integrity import Pinned
from pytest_qlora.lab.jobs import ModelSpec
from pytest_qlora.lab.worker.load import load_base, load_config, weightless_model
from pytest_qlora.subjects.plan.worker.patches.transformers import reading_weights_from

Layout = dict[str, tuple[tuple[int, ...], Any]]
"""The shape and dtype of each tensor in a base's weight files, by name."""

Reader = Callable[[tuple[int, ...], Any], Any]
"""A function that invents a saved tensor from its shape and dtype. The loader only calls `to` on the result."""


@contextmanager
def config_only_base(spec: ModelSpec, layers: int | None = None) -> Iterator[ModelSpec]:
    """Yield the spec of a temporary copy of the base that has only its config and code, and loads on a CPU.

    The copy keeps the first `layers` layers. A base that is stored quantized is changed to be quantized while loading.
    """
    config, quantization = load_config(spec), spec.quantization
    if stored := vars(config).pop("quantization_config", None):
        if (method := stored.get("quant_method", "bitsandbytes")) != "bitsandbytes":
            raise BadInput(f"a base quantized with {method} cannot be traced; only bitsandbytes can")
        quantization = {key: value for key, value in stored.items() if key.startswith(("load_in", "bnb_", "llm_"))}
    if layers:
        text = config.get_text_config()
        for key, value in list(vars(text).items()):
            if isinstance(value, list) and len(value) == text.num_hidden_layers:
                setattr(text, key, value[:layers])
        text.num_hidden_layers = layers
    with tempfile.TemporaryDirectory() as folder:
        config.to_json_file(Path(folder, "config.json"))
        for code in spec.folder.path.glob("*.py"):
            shutil.copy(code, folder)
        place = Pinned(path=Path(folder), digest="")
        yield spec.model_copy(update={"folder": place, "device": "cpu", "quantization": quantization})


def weights_layout(spec: ModelSpec) -> Layout:
    """Return the tensors that `save_pretrained` would write.

    Tied weights appear once. Experts appear one by one, and are fused while loading.
    """
    options = {"dtype": torch.bfloat16, "attn_implementation": "eager"}
    model = weightless_model(load_config(spec), spec.model_class, spec.trust_remote_code, **options)
    untied = {name: tensor for name, tensor in model.state_dict().items() if name not in model.all_tied_weights_keys}
    return {name: (tuple(saved.shape), saved.dtype) for name, saved in revert_weight_conversion(model, untied).items()}


def layer_and_part(name: str) -> tuple[int, str] | None:
    """Split a tensor's name into its layer number and the rest. Return None outside the language model's layers."""
    numbered = re.search(r"\.(\d+)\.(.*)", name)
    return (int(numbered[1]), numbered[2]) if numbered and not re.search("vis|audio", name) else None


def load_without_files(spec: ModelSpec, layout: Layout, read: Reader) -> Any:
    """Load the base, taking each tensor in `layout` from `read` instead of from a file."""
    with reading_weights_from(_File(layout, read)):
        return load_base(spec)


@dataclass
class _Slice:
    shape: tuple[int, ...]
    dtype: Any
    read: Reader

    def __getitem__(self, _: Any) -> Any:
        return self.read(self.shape, self.dtype)


@dataclass(eq=False)
class _File:
    """An imitation of an open safetensors file."""

    layout: Layout
    read: Reader

    def keys(self) -> list[str]:
        return list(self.layout)

    def get_slice(self, name: str) -> _Slice:
        return _Slice(*self.layout[name], self.read)

    def __exit__(self, *_: object) -> None:
        pass
