"""Comparing an adapter's tensors with the tensors that PEFT builds from its config on a base without weights."""

import copy
import dataclasses
import re
from collections.abc import Iterable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch
import transformers
from peft import PEFT_TYPE_TO_CONFIG_MAPPING, get_peft_model, get_peft_model_state_dict
from peft.tuners.tuners_utils import BaseTunerLayer
from peft.utils.other import AuxiliaryTrainingWrapper, ModulesToSaveWrapper, get_pattern_key
from peft.utils.transformers_weight_conversion import convert_peft_adapter_state_dict_for_transformers
from safetensors.torch import load_file

from pytest_qlora.core.errors import BadInput
from pytest_qlora.data.adapter_files import CONFIG, WEIGHTS
from pytest_qlora.data.model_folder import read_settings
from pytest_qlora.lab.evidence import ClassJob, FittingClass, Layout
from pytest_qlora.lab.worker.attach import embedding_and_head_names, vocabulary_in
from pytest_qlora.lab.worker.load import load_config, own_class, text_classes, weightless_model

Tensors = dict[str, Any]

_PREFIX = "base_model.model."
_BY_TASK = {
    "CAUSAL_LM": "AutoModelForCausalLM",
    "SEQ_2_SEQ_LM": "AutoModelForSeq2SeqLM",
    "SEQ_CLS": "AutoModelForSequenceClassification",
    "TOKEN_CLS": "AutoModelForTokenClassification",
    "QUESTION_ANS": "AutoModelForQuestionAnswering",
    "FEATURE_EXTRACTION": "AutoModel",
}
_HEADS = ("score", "classifier", "pre_classifier", "qa_outputs")
"""PEFT lists all of these in `modules_to_save` for a model with such a head, whichever of them the model has."""
_INIT_SETTINGS = ("loftq_config", "eva_config", "corda_config", "astra_config", "lora_ga_config", "runtime_config")


class Unbuildable(Exception):
    """PEFT cannot build the adapter."""


def layout(kind: type, settings: dict[str, Any], tensors: Tensors, base: Path, trust_remote_code: bool) -> Layout:
    """Compare the tensors with those that PEFT builds on each possible class of the base, and return the best fit.

    `kind` is PEFT's config class for the adapter, and `settings` are its arguments.
    """
    try:
        config = transformers.AutoConfig.from_pretrained(base, trust_remote_code=trust_remote_code)
    except Exception as error:
        raise BadInput(f"transformers cannot read the base's config.json: {_one_line(error)}") from None
    if labels := [
        len(t) for key, t in tensors.items() if re.search(r"\.(score|classifier)(\.out_proj)?\.weight$", key)
    ]:
        config.num_labels = labels[0]
    found, refusals = [], []
    for base_model in _possible_bases(config, settings, trust_remote_code):
        try:
            found.append(_compare(base_model, kind, settings, tensors))
        except Unbuildable as error:
            refusals.append(error)
        if found and not (found[-1].missing or found[-1].unexpected):
            break
    if not found:
        raise (
            refusals[0] if refusals else Unbuildable(f"the base has no model for the task {settings.get('task_type')}")
        )
    return min(found, key=lambda layout: len(layout.missing) + len(layout.unexpected))


def fitting_class(job: ClassJob) -> FittingClass:
    config, folder = load_config(job.model), job.adapter.path
    settings = read_settings(folder / CONFIG)
    kind = PEFT_TYPE_TO_CONFIG_MAPPING.get(str(settings.get("peft_type")))
    if kind and (others := [kind.__name__ for kind in text_classes(config)]):
        known = {field.name: settings[field.name] for field in dataclasses.fields(kind) if field.name in settings}
        with suppress(Unbuildable):  # Loading the adapter will report the cause.
            found = layout(kind, known, load_file(folder / WEIGHTS), job.model.folder.path, job.model.trust_remote_code)
            if found.architecture in others:
                return FittingClass(name=found.architecture)
    return FittingClass(name=None)


def _one_line(error: Exception) -> str:
    return " ".join(str(error).split())[:300]


def _possible_bases(config: Any, settings: dict[str, Any], trust_remote_code: bool) -> Iterator[Any]:
    """Yield the base, without weights, in each class that the adapter might be loaded on.

    The classes of a multimodal base come first, then the class for the adapter's task.
    """
    task, mapping = _BY_TASK.get(str(settings.get("task_type"))), settings.get("auto_mapping")
    recorded = mapping.get("base_model_class") if isinstance(mapping, dict) and not task else None
    seen = set()
    if own_class(config) is not transformers.AutoModelForCausalLM:
        for name in (None, *(kind.__name__ for kind in text_classes(config))):
            seen.add(type(model := weightless_model(config, name, trust_remote_code)))
            yield model
    for name in (task, recorded, *(config.architectures or ()), "AutoModelForCausalLM"):
        kind: Any = getattr(transformers, name, None) if isinstance(name, str) else None
        model = None
        # An auto class raises ValueError if it does not cover this base.
        with suppress(ValueError), torch.device("meta"):
            if name in _BY_TASK.values() and kind:
                model = kind.from_config(copy.deepcopy(config), trust_remote_code=trust_remote_code)
            elif hasattr(kind, "_from_config") and kind not in seen:
                model = kind._from_config(copy.deepcopy(config))
        if model is not None and type(model) not in seen:
            seen.add(type(model))
            yield model


def _compare(base: Any, kind: type, settings: dict[str, Any], tensors: Tensors) -> Layout:
    base_rows = saved_rows = 0
    with suppress(NotImplementedError, AttributeError):  # A model that does not read text has no embedding.
        base_rows = base.get_input_embeddings().weight.shape[0]
        saved_rows = vocabulary_in({key: tensor.shape for key, tensor in tensors.items()}, base)
    plain = {key: copy.deepcopy(value) for key, value in settings.items() if key not in _INIT_SETTINGS}
    if isinstance(plain.get("init_lora_weights"), str):  # Initializers need real weights, and change no shape.
        plain["init_lora_weights"] = True
    if plain.get("task_type") and base.can_generate() and not base.config.is_encoder_decoder:
        plain["task_type"] = "CAUSAL_LM"  # The base's class decides, whatever task the config names.
    try:
        with torch.device("meta"):
            if saved_rows not in (0, base_rows):
                base.resize_token_embeddings(saved_rows, mean_resizing=False)
            ends = _embedding_prefixes(base)
            model = get_peft_model(base, kind(**plain | {"base_model_name_or_path": None}))
            needed = get_peft_model_state_dict(model, save_embedding_layers=False)
    except Exception as error:
        raise Unbuildable(_one_line(error)) from error
    config = model.peft_config["default"]
    # If old tensor names cannot be converted, comparing them unconverted shows which are at fault.
    with suppress(Exception):
        tensors = convert_peft_adapter_state_dict_for_transformers(
            model=model, peft_config=config, adapter_state_dict=dict(tensors), adapter_name="default"
        )
    # Older releases saved DoRA's magnitudes under another name, and PEFT still reads both.
    tensors = {re.sub(r"(lora_magnitude_vector)\.weight$", r"\1", key): tensor for key, tensor in tensors.items()}
    whole = {key: value for key, value in model.state_dict().items() if key.removeprefix(_PREFIX).startswith(ends)}
    allowed = {key.replace(".default.", "."): value for key, value in whole.items()} | needed
    adapted = [name for name, module in base.named_modules() if isinstance(module, BaseTunerLayer)]
    wrapped = [name for name, module in base.named_modules() if isinstance(module, AuxiliaryTrainingWrapper)]
    return Layout(
        architecture=type(base).__name__,
        expected=len(needed),
        missing=sorted(needed.keys() - tensors.keys()),
        unexpected=sorted(tensors.keys() - allowed.keys()),
        misshapen={
            key: (list(tensors[key].shape), list(allowed[key].shape))
            for key in sorted(tensors.keys() & allowed.keys())
            if tensors[key].shape != allowed[key].shape
        },
        unmatched={key: entries for key, entries in _unmatched(base, config, adapted).items() if entries},
        idle_alternatives=_idle_alternatives(config.target_modules, adapted),
        layers=len(_layers(name for name, _ in base.named_modules())),
        adapted_layers=len(_layers(adapted)),
        base_rows=base_rows,
        saved_rows=saved_rows,
        trains_embeddings=any(f"{name}.".startswith(ends) for name in (*adapted, *wrapped)),
    )


def _embedding_prefixes(model: Any) -> tuple[str, ...]:
    try:
        return tuple(f"{name}." for name in embedding_and_head_names(model))
    except NotImplementedError:
        return ()


def _layers(names: Iterable[str]) -> set[int]:
    """Return the layer numbers that occur in these module names."""
    return {int(match[1]) for name in names if (match := re.search(r"\.(\d+)\.", name))}


def _unmatched(base: Any, config: Any, adapted: list[str]) -> dict[str, list[str]]:
    """Return, by config key, the entries that match nothing. PEFT complains only if no entry at all matches."""
    modules = dict(base.named_modules())
    saved = [name for name, module in modules.items() if isinstance(module, ModulesToSaveWrapper)]
    parameters = [
        f"{name.replace('.base_layer', '')}.{modules[name].parameter_name}"
        for name in adapted
        if hasattr(modules[name], "parameter_name")
    ]

    def absent(entries: Any, names: Iterable[str]) -> list[str]:
        dotted = [f".{name}" for name in names]
        listed = () if isinstance(entries, str) else entries or ()
        return sorted(entry for entry in listed if not any(name.endswith(f".{entry}") for name in dotted))

    def idle(patterns: Any) -> list[str]:
        used = {get_pattern_key(list(patterns or ()), name) for name in (*adapted, *parameters)}
        return sorted(set(patterns or ()) - used)

    chosen = getattr(config, "layers_to_transform", None)
    layers = [chosen] if isinstance(chosen, int) else chosen or []
    return {
        # A module that exists but is excluded, or lies outside the chosen layers, was not misspelt.
        "target_modules": absent(config.target_modules, [*modules, *parameters]),
        "target_parameters": absent(getattr(config, "target_parameters", None), parameters),
        "modules_to_save": [
            entry
            for entry in sorted(set(config.modules_to_save or ()))
            if not any(name.endswith(entry) for name in saved)
            and absent([entry], modules)
            and not (entry in _HEADS and config.task_type != "CAUSAL_LM")
        ],
        "layers_to_transform": [str(layer) for layer in layers if layer not in _layers(adapted)],
        "rank_pattern": idle(getattr(config, "rank_pattern", None)),
        "alpha_pattern": idle(getattr(config, "alpha_pattern", None)),
    }


def _idle_alternatives(targets: Any, adapted: list[str]) -> list[str]:
    """Return the words in the `(a|b)` groups of a regular expression that occur in no adapted module's name."""
    groups = re.findall(r"\((?:\?:)?(\w+(?:\|\w+)+)\)", targets) if isinstance(targets, str) else []
    words = {word for group in groups for word in group.split("|")}
    return sorted(word for word in words if not any(word in name for name in adapted))
