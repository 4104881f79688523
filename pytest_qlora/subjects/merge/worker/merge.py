"""Merge an adapter into its base in place, so that the host never holds two copies of the model."""

import functools
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import torch
from peft.tuners.lora import Linear
from peft.utils.integrations import dequantize_module_weight, get_bnb_param_type
from transformers.pytorch_utils import Conv1D

from pytest_qlora.core.errors import BadInput
from pytest_qlora.data.base_files import weight_files
from pytest_qlora.engine.worker.shared import take_base
from pytest_qlora.lab.worker import progress
from pytest_qlora.lab.worker.attach import attach_adapter, leaves_the_base_alone
from pytest_qlora.lab.worker.load import load_config, weightless_model
from pytest_qlora.subjects.merge.evidence import MergeJob, Saved
from pytest_qlora.subjects.merge.worker.write import FolderWriter, non_language_tensors

_FLOATS = ("bfloat16", "float16", "float32")
_CARDS = ("cuda",)
"""The devices on which layers are merged one at a time."""
_COPIERS = 4
"""Threads that copy merged layers to the host. Most of a copy's time is page faults, which run in parallel."""


def merge(job: MergeJob) -> Saved:
    config, spec = load_config(job.model), job.model.model_copy(update={"model_class": None})
    stored = str(getattr(config, "dtype", None)).removeprefix("torch.")
    dtype = job.dtype or (stored if stored in _FLOATS else job.model.dtype)
    prequantized = getattr(config, "quantization_config", None) is not None
    on_the_card = spec.device in _CARDS and job.into != "quantized" and leaves_the_base_alone(job.adapter.path)
    waiting: dict[Any, Callable[[], Any]] = {}
    if job.into == "quantized":
        if not (job.model.quantization or prequantized):
            raise BadInput('merge.into = "quantized" needs a [quantization] table')
        base = take_base(spec)
    elif job.into == "original" and prequantized:
        raise BadInput(
            'the base is stored quantized, so its original weights are unavailable; use into = "dequantized"'
        )
    elif job.into == "dequantized" and (job.model.quantization or prequantized):
        base = take_base(spec)
        # Plain LoRA reads no weight before merging, so each weight can stay quantized on the card until then.
        waiting = _dequantize(base, getattr(torch, dtype), later=on_the_card)
    else:
        base = take_base(spec.model_copy(update={"quantization": None, "device": "cpu", "dtype": dtype}))

    output = FolderWriter(job, base, stored, dtype)
    adapted = _language_part(base, job) if job.model.model_class else base
    tuned = attach_adapter(adapted, job.adapter.path)
    if _untie_if_adapted(adapted):
        base.config.tie_word_embeddings = base.config.get_text_config().tie_word_embeddings = False
    progress.report(1, 3)
    try:
        with torch.no_grad():
            if on_the_card:
                _merge_on_the_card(adapted, waiting, spec.device)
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
    """Return the text-only model that the adapter's keys fit. It shares its modules with the multimodal base."""
    part = weightless_model(load_config(job.model), job.model.model_class, job.model.trust_remote_code)
    part.config = base.config.get_text_config()
    setattr(part, part.base_model_prefix, base.get_decoder())
    part.set_output_embeddings(base.get_output_embeddings())
    for name in ("is_loaded_in_4bit", "is_loaded_in_8bit", "hf_quantizer"):  # PEFT chooses its layers by these.
        if hasattr(base, name):
            setattr(part, name, getattr(base, name))
    return part


def _merge_on_the_card(model: Any, waiting: dict[Any, Callable[[], Any]], device: str) -> None:
    """Run PEFT's merge on the card, one layer at a time. On the host, seven billion weights take a minute."""
    adapted = {layer.base_layer: layer for layer in model.modules() if isinstance(layer, Linear)}
    adapted.pop(getattr(model.get_output_embeddings(), "base_layer", None), None)  # The head may not fit on the card.
    with ThreadPoolExecutor(_COPIERS) as pool:
        copying: list[Any] = []
        for module in waiting | adapted:
            if module in waiting:
                module.weight.data = waiting.pop(module)()
            layer = adapted.get(module, module).to(device)
            if module in adapted:
                layer.merge()
            copying.append(pool.submit(layer.cpu))
            if len(copying) > _COPIERS:
                copying.pop(0).result()
        for copy in copying:
            copy.result()


def _dequantize(model: Any, dtype: Any, *, later: bool) -> dict[Any, Callable[[], Any]]:
    """Dequantize the model onto the host, one layer at a time, giving exactly the weights that were judged.

    With `later`, the language model's layers are left empty. The result maps each of them to a function that computes
    its weight.
    """
    layers = [name for name, module in model.named_modules() if get_bnb_param_type(getattr(module, "weight", None))]
    if (
        not layers
        and getattr(model, "hf_quantizer", None)
        and "bitsandbytes" not in str(model.quantization_method).lower()
    ):
        raise BadInput("only a bitsandbytes base can be dequantized; merge it elsewhere, and name that in merge.path")
    for parameter in model.parameters():
        # Copy the weight, because a single one that points into a mapped file keeps the whole file in memory.
        if parameter.device.type == "cpu" and not get_bnb_param_type(parameter):
            parameter.data = parameter.data.clone()
    waiting: dict[Any, Callable[[], Any]] = {}
    others = non_language_tensors(model)
    for done, name in enumerate(layers):
        progress.report(done, len(layers))
        old = model.get_submodule(name)
        sizes = (old.in_features, old.out_features)
        transposed = getattr(old, "source_cls", torch.nn.Linear) is Conv1D
        with torch.device("meta"):
            new: Any = Conv1D(*sizes[::-1]) if transposed else torch.nn.Linear(*sizes)
        dense = functools.partial(_dense_weight, old, dtype, transposed=transposed)
        if later and f"{name}.weight" not in others:
            waiting[new] = dense
        values = torch.empty(new.weight.shape, dtype=dtype) if new in waiting else dense().cpu()
        new.weight, new.bias = torch.nn.Parameter(values, requires_grad=False), old.bias
        model.set_submodule(name, new)
    if quantizer := getattr(model, "hf_quantizer", None):
        quantizer.remove_quantization_config(model)
    model.is_loaded_in_4bit = model.is_loaded_in_8bit = False
    model.to("cpu", dtype)
    return waiting


def _dense_weight(layer: Any, dtype: Any, *, transposed: bool) -> Any:
    weight = dequantize_module_weight(layer).to(dtype)
    return weight.T.contiguous() if transposed else weight


def _untie_if_adapted(model: Any) -> bool:
    """Untie the head from the embedding if the adapter changes either, and return whether it was untied.

    Otherwise an update merged into one of the two matrices would change the other too.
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
