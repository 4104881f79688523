"""Merging an adapter into its base, in place: the host never holds the model twice."""

import json
import shutil
from pathlib import Path
from typing import Any

import torch
from peft.utils.integrations import dequantize_module_weight, get_bnb_param_type
from transformers.pytorch_utils import Conv1D

from pytest_qlora.core.errors import BadInput
from pytest_qlora.core.files import building
from pytest_qlora.core.jobs.merge import MergeJob, Saved
from pytest_qlora.data.base_files import TOKENIZER_FILES, has_tokenizer, weight_files
from pytest_qlora.data.model_folder import declared_stop_tokens
from pytest_qlora.worker import progress
from pytest_qlora.worker.attach import attach_adapter
from pytest_qlora.worker.load import load_base, load_config, load_tokenizer

_SHARD_BYTES = 2 * 10**9
_FLOATS = ("bfloat16", "float16", "float32")


def merge(job: MergeJob) -> Saved:
    config = load_config(job.model)
    stored = str(getattr(config, "dtype", None)).removeprefix("torch.")
    dtype = job.dtype or (stored if stored in _FLOATS else job.model.dtype)
    prequantized = getattr(config, "quantization_config", None) is not None
    if job.into == "quantized":
        if not (job.model.quantization or prequantized):
            raise BadInput('merge.into = "quantized" needs a [quantization] table')
        base = load_base(job.model)
    elif job.into == "original" and prequantized:
        raise BadInput('the base is stored quantized, so its original weights are not there; use into = "dequantized"')
    elif job.into == "dequantized" and (job.model.quantization or prequantized):
        base = _dequantized(load_base(job.model), getattr(torch, dtype))
    else:
        base = load_base(job.model.model_copy(update={"quantization": None, "device": "cpu", "dtype": dtype}))

    tuned = attach_adapter(base, job.adapter.path)
    _untie_if_adapted(base)
    progress.report(1, 3)
    try:
        with torch.no_grad():
            merged = tuned.merge_and_unload()
    except (NotImplementedError, AttributeError, ValueError, RuntimeError) as error:
        raise BadInput(f"PEFT cannot merge this adapter: {error}") from error
    progress.report(2, 3)
    if job.into != "quantized":
        merged.to(getattr(torch, dtype))  # Saved modules and DoRA leave float32 behind.
    with building(job.output) as folder:
        _save(merged, job, folder)
        return Saved(size_bytes=sum(file.stat().st_size for file in weight_files(folder)))


def _dequantized(model: Any, dtype: Any) -> Any:
    """The very weights that were judged, moved to the host one layer at a time."""
    layers = [name for name, module in model.named_modules() if get_bnb_param_type(getattr(module, "weight", None))]
    if (
        not layers
        and getattr(model, "hf_quantizer", None)
        and "bitsandbytes" not in str(model.quantization_method).lower()
    ):
        raise BadInput("only a bitsandbytes base can be dequantized; merge it elsewhere, and name that in merge.path")
    for parameter in model.parameters():
        # One weight that still points into a mapped file keeps all of that file resident.
        if parameter.device.type == "cpu" and not get_bnb_param_type(parameter):
            parameter.data = parameter.data.clone()
    for done, name in enumerate(layers):
        progress.report(done, len(layers))
        old = model.get_submodule(name)
        weight = dequantize_module_weight(old).to("cpu", dtype)
        transposed = getattr(old, "source_cls", None) is Conv1D
        with torch.device("meta"):
            new = Conv1D(*weight.shape) if transposed else torch.nn.Linear(*reversed(weight.shape))
        new.weight = torch.nn.Parameter(weight.T.contiguous() if transposed else weight, requires_grad=False)
        new.bias = old.bias
        model.set_submodule(name, new)
    if quantizer := getattr(model, "hf_quantizer", None):
        quantizer.remove_quantization_config(model)
    model.is_loaded_in_4bit = model.is_loaded_in_8bit = False
    return model.to("cpu", dtype)


def _untie_if_adapted(model: Any) -> None:
    """An update merged into one of two tied matrices would land in the other too.

    https://github.com/huggingface/peft/issues/2777
    """
    ends = [model.get_input_embeddings(), model.get_output_embeddings()]
    if ends[1] is None or not any(list(end.children()) for end in ends):
        return
    shared = {parameter.data_ptr() for parameter in ends[0].parameters()}
    for name, module in ends[1].named_modules():
        weight = dict(module.named_parameters(recurse=False)).get("weight")
        if weight is not None and "lora_" not in name and weight.data_ptr() in shared:
            module.weight = torch.nn.Parameter(weight.detach().clone(), requires_grad=False)
            model.config.tie_word_embeddings = model.config.get_text_config().tie_word_embeddings = False


def _save(model: Any, job: MergeJob, folder: Path) -> None:
    adapter, base = job.adapter.path, job.model.folder.path
    generation = model.generation_config.to_diff_dict()
    # transformers refuses to save a generation config that it would load, such as a temperature without sampling.
    model.generation_config = type(model.generation_config)()
    model.save_pretrained(folder, max_shard_size=_SHARD_BYTES)
    stops = {*declared_stop_tokens(base), *declared_stop_tokens(adapter)}
    source = adapter if has_tokenizer(adapter) else base
    if has_tokenizer(source):
        stops |= {load_tokenizer(job.model, adapter).eos_token_id} - {None}
    for name in TOKENIZER_FILES:
        if (source / name).is_file():
            shutil.copyfile(source / name, folder / name)
    generation.pop("_from_model_config", None)  # With it, transformers would prefer config.json's stop token.
    generation["eos_token_id"] = sorted(stops) or None
    (folder / "generation_config.json").write_text(json.dumps(generation, indent=2))
