"""Merging an adapter into its base, in place: the host never holds the model twice."""

from typing import Any

import torch
from peft.utils.integrations import dequantize_module_weight, get_bnb_param_type
from transformers.pytorch_utils import Conv1D

from pytest_qlora.core.errors import BadInput
from pytest_qlora.core.jobs.merge import MergeJob, Saved
from pytest_qlora.data.base_files import weight_files
from pytest_qlora.worker import progress
from pytest_qlora.worker.attach import attach_adapter
from pytest_qlora.worker.classes import hollow_model
from pytest_qlora.worker.load import load_base, load_config
from pytest_qlora.worker.merged_folder import MergedFolder

_FLOATS = ("bfloat16", "float16", "float32")


def merge(job: MergeJob) -> Saved:
    config, spec = load_config(job.model), job.model.model_copy(update={"model_class": None})
    stored = str(getattr(config, "dtype", None)).removeprefix("torch.")
    dtype = job.dtype or (stored if stored in _FLOATS else job.model.dtype)
    prequantized = getattr(config, "quantization_config", None) is not None
    if job.into == "quantized":
        if not (job.model.quantization or prequantized):
            raise BadInput('merge.into = "quantized" needs a [quantization] table')
        base = load_base(spec)
    elif job.into == "original" and prequantized:
        raise BadInput('the base is stored quantized, so its original weights are not there; use into = "dequantized"')
    elif job.into == "dequantized" and (job.model.quantization or prequantized):
        base = _dequantized(load_base(spec), getattr(torch, dtype))
    else:
        base = load_base(spec.model_copy(update={"quantization": None, "device": "cpu", "dtype": dtype}))

    output = MergedFolder(job, base, stored, dtype)
    adapted = _language_part(base, job) if job.model.model_class else base
    tuned = attach_adapter(adapted, job.adapter.path)
    if _untie_if_adapted(adapted):
        base.config.tie_word_embeddings = base.config.get_text_config().tie_word_embeddings = False
    progress.report(1, 3)
    try:
        with torch.no_grad():
            tuned.merge_and_unload()
    except (NotImplementedError, AttributeError, ValueError, RuntimeError) as error:
        raise BadInput(f"PEFT cannot merge this adapter: {error}") from error
    if adapted is not base:
        base.set_output_embeddings(adapted.get_output_embeddings())
    progress.report(2, 3)
    if job.into != "quantized":
        base.to(getattr(torch, dtype))  # Saved modules and DoRA leave float32 behind.
    with job.building() as folder:
        output.write(folder)
        return Saved(size_bytes=sum(file.stat().st_size for file in weight_files(folder)))


def _language_part(base: Any, job: MergeJob) -> Any:
    """A model of the class that the adapter's keys fit, made of the whole model's own modules."""
    part = hollow_model(load_config(job.model), job.model.model_class, job.model.trust_remote_code)
    part.config = base.config.get_text_config()
    setattr(part, part.base_model_prefix, base.get_decoder())
    part.set_output_embeddings(base.get_output_embeddings())
    for name in ("is_loaded_in_4bit", "is_loaded_in_8bit", "hf_quantizer"):  # PEFT chooses its layers by these.
        if hasattr(base, name):
            setattr(part, name, getattr(base, name))
    return part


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


def _untie_if_adapted(model: Any) -> bool:
    """An update merged into one of two tied matrices would land in the other too.

    https://github.com/huggingface/peft/issues/2777
    """
    ends = [model.get_input_embeddings(), model.get_output_embeddings()]
    if ends[1] is None or not any(list(end.children()) for end in ends):
        return False
    shared, untied = {parameter.data_ptr() for parameter in ends[0].parameters()}, False
    for name, module in ends[1].named_modules():
        weight = dict(module.named_parameters(recurse=False)).get("weight")
        if weight is not None and "lora_" not in name and weight.data_ptr() in shared:
            module.weight = torch.nn.Parameter(weight.detach().clone(), requires_grad=False)
            untied = True
    return untied
