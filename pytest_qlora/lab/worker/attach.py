"""Attaching a saved adapter to the base, as plain PEFT would."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
from peft import PeftConfig, PeftModel, get_peft_model_state_dict
from safetensors.torch import load_file

from pytest_qlora.core.errors import BadInput
from pytest_qlora.core.text import count, some_of
from pytest_qlora.data.adapter_files import CONFIG, WEIGHTS, base_changing_init
from pytest_qlora.data.fingerprint import stored_tensors
from pytest_qlora.data.model_folder import read_settings


def attach_adapter(model: Any, folder: Path) -> Any:
    """Return the model with the adapter loaded for inference. Raise BadInput if PEFT would drop any of its tensors."""
    init = base_changing_init(read_settings(folder / CONFIG))
    if init and getattr(model, "is_quantized", False):
        raise BadInput(
            f'init_lora_weights = "{init}" rewrites the base\'s weights on loading, which PEFT cannot do once they are '
            "quantized; leave out [quantization], or save the adapter converted to plain LoRA"
        )
    grow_vocabulary(model, saved_vocabulary(model, folder))
    config = PeftConfig.from_pretrained(str(folder))
    if config.task_type is not None:  # The base generates text, whatever task the config names.
        config.task_type = "CAUSAL_LM"
    config.inference_mode = True
    ends = tuple(f"base_model.model.{name}." for name in embedding_and_head_names(model))
    unbound: list[str] = []  # PEFT silently drops the tensors that match no parameter.
    watch = model.register_load_state_dict_post_hook(lambda _, keys: unbound.extend(keys.unexpected_keys))
    with torch.random.fork_rng(), watch:
        torch.manual_seed(0)  # PiSSA's fast SVD is random, and two loads must give one model.
        tuned = PeftModel.from_pretrained(model, str(folder), config=config).eval()
    # With a resized vocabulary PEFT saves the embeddings again, under names that it does not read.
    unbound = [key for key in unbound if ".lora_" in key or not key.startswith(ends)]
    if unbound and not config.is_prompt_learning:
        names = some_of((key.removeprefix("base_model.model.").replace(".default", "") for key in sorted(unbound)), 2)
        raise BadInput(
            f"{count(len(unbound), 'tensor')} of the adapter would bind to nothing in a {type(model).__name__}, "
            f"so it is not scored: {names}; `qlora check` names the cause"
        )
    return tuned


def leaves_the_base_alone(folder: Path) -> bool:
    """Whether attaching this adapter only adds LoRA's matrices, so that unloading it restores the base."""
    names = (tensor.name for tensor in stored_tensors(folder / WEIGHTS))
    only_lora = all(name.endswith((".lora_A.weight", ".lora_B.weight")) for name in names)
    return only_lora and not base_changing_init(read_settings(folder / CONFIG))


def saved_vocabulary(model: Any, folder: Path) -> int:
    """Return the number of tokens in the embedding matrices that the adapter saves, or 0 if it saves none."""
    return vocabulary_in({tensor.name: tensor.shape for tensor in stored_tensors(folder / WEIGHTS)}, model)


def embedding_and_head_names(model: Any) -> list[str]:
    ends = (model.get_input_embeddings(), model.get_output_embeddings())
    return [name for name, module in model.named_modules() if any(module is end for end in ends)]


def vocabulary_in(shapes: Mapping[str, Sequence[int]], model: Any) -> int:
    """Return the number of tokens in the embedding matrices among an adapter's tensor `shapes`, or 0 if it has none."""
    keys = [
        f"base_model.model.{name}.{part}"
        for name in embedding_and_head_names(model)
        for part in ("weight", "base_layer.weight", "token_adapter.base_layer.weight")
    ]
    return max((shapes[key][0] for key in keys if len(shapes.get(key, ())) == 2), default=0)


def grow_vocabulary(model: Any, size: int) -> None:
    """Grow the embedding and the head to `size` tokens. New rows are zero, so that they are the same on every load."""
    rows = model.get_input_embeddings().weight.shape[0]
    if size > rows:
        model.resize_token_embeddings(size, mean_resizing=False)
        for end in (model.get_input_embeddings(), model.get_output_embeddings()):
            if end is not None:
                end.weight.data[rows:] = 0


def loading_problems(model: Any, folder: Path) -> list[str]:
    """List how the attached adapter differs from its file. PEFT itself at most warns about such differences."""
    saved = load_file(folder / WEIGHTS)
    embeddings = any(".lora_" not in key and ("embed" in key or "lm_head" in key or "wte" in key) for key in saved)
    live = get_peft_model_state_dict(model, save_embedding_layers=False)
    optional = get_peft_model_state_dict(model, save_embedding_layers=True) if embeddings else {}
    loaded = optional | live
    shared = sorted(saved.keys() & loaded.keys())
    found = {
        "in the file but not used": sorted(saved.keys() - loaded.keys()),
        "needed but not in the file": sorted(live.keys() - saved.keys()),
        "not finite": [key for key in shared if not saved[key].isfinite().all()],
        "different in memory": [key for key in shared if not _same(saved[key], loaded[key])],
    }
    return [f"{count(len(keys), 'tensor')} {what}: {some_of(keys, 2)}" for what, keys in found.items() if keys]


def _same(saved: Any, loaded: Any) -> bool:
    # PEFT creates an adapter in the base's dtype before it upcasts, which may round once.
    return saved.shape == loaded.shape and bool(
        torch.isclose(saved.float(), loaded.float().cpu(), rtol=2**-7, atol=1e-7, equal_nan=True).all()
    )
