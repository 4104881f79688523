"""Which parameter of a model each tensor of a checkpoint is loaded into."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import WeightConverter, WeightRenaming, rename_source_key

from pytest_qlora.data.base_files import weight_files
from pytest_qlora.data.fingerprint import StoredTensor, stored_tensors


@dataclass
class Stored:
    parameters: dict[str, list[StoredTensor]] = field(default_factory=dict)
    """By the model's own name for it. Fused experts are made of several."""
    attached: dict[str, list[StoredTensor]] = field(default_factory=dict)
    """By module, what is no parameter of it: the state of a quantization, or a buffer that is now computed."""
    extra: list[StoredTensor] = field(default_factory=list)
    """Of parts that the class lacks and a server may use, such as a head that predicts several tokens."""


def stored_for(model: Any, folder: Path) -> Stored:
    """Read from the files' headers, with transformers' own renamings. The model may be hollow."""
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


def beside_the_language_model(model: Any) -> set[str]:
    """The names of the tensors of a vision tower, a projector and the like."""
    if model.config.get_text_config() is model.config:
        return set()
    parts = (model.get_decoder(), model.get_output_embeddings())
    within = tuple(f"{name}." for name, module in model.named_modules() if any(module is part for part in parts))
    return set() if "." in within else {name for name in model.state_dict() if not name.startswith(within)}
