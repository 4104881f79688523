"""Jobs that need the training libraries: describing the machine, and checking or resolving a recipe's settings."""

import dataclasses
import inspect
import platform
import re
import tempfile
import typing
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import torch
import trl
from peft import LoraConfig
from pydantic import ConfigDict, TypeAdapter, ValidationError
from transformers import BitsAndBytesConfig

from pytest_qlora.core.text import nearest
from pytest_qlora.data.modes import fitting_mode, modes_of
from pytest_qlora.lab.environment import host_memory
from pytest_qlora.lab.evidence import (
    Chosen,
    LibraryTablesJob,
    Machine,
    MachineJob,
    Mode,
    ModeJob,
    Problems,
    Targets,
    TargetsJob,
)
from pytest_qlora.lab.worker.load import load_tokenizer, weightless_adapted_model

_NO_EFFECT = {
    "training.model_init_kwargs": "has no effect, since the base is loaded from [base] and [quantization]",
    "training.dataset_text_field": "has no effect, since the trainer gets rows that are already tokenized",
    "training.output_dir": "has no effect: the candidate is kept under qlora-out/candidates",
    "training.resume_from_checkpoint": "has no effect: an interrupted candidate resumes by itself",
    "training.push_to_hub": "would publish an adapter before the gate has judged it",
    "training.hub_token": "would be written into receipts; use the HF_TOKEN variable",
}
_SELECT_TARGETS = {"target_modules", "exclude_modules", "target_parameters", "layers_to_transform", "layers_pattern"}
_FLOATS = ("bfloat16", "float16", "float32")
_CHOICES = {
    "quantization.bnb_4bit_quant_type": ("nf4", "fp4"),
    "quantization.bnb_4bit_compute_dtype": _FLOATS,
    "quantization.bnb_4bit_quant_storage": ("uint8", "int8", *_FLOATS),
}
_POSITIVE = {
    "lora.r",
    "training.max_length",
    "training.per_device_train_batch_size",
    "training.per_device_eval_batch_size",
    "training.gradient_accumulation_steps",
}


def machine(job: MachineJob) -> Machine:
    if torch.cuda.is_available():
        card = torch.cuda.get_device_properties(0)
        return Machine(
            kind="cuda", name=card.name, total_bytes=card.total_memory, bf16=card.major >= 8, uuid=f"GPU-{card.uuid}"
        )
    name = re.search(r"model name\s*: (.+)", _read("/proc/cpuinfo"))
    return Machine(
        kind="cpu",
        name=f"CPU ({name[1] if name else platform.machine()})",
        total_bytes=host_memory(),
        bf16=True,
    )


def _read(path: str) -> str:
    return Path(path).read_text() if Path(path).exists() else ""


def targets(job: TargetsJob) -> Targets:
    found: list[list[str]] = []
    for settings in job.configs:
        chosen = {key: value for key, value in settings.items() if key in _SELECT_TARGETS}
        try:
            model = weightless_adapted_model(job.model, chosen)
        except ValueError:  # Nothing matches.
            found.append([])
            continue
        found.append(sorted(name for name, _ in model.named_parameters() if ".lora_" in name))
    return Targets(modules=found)


def choose_mode(job: ModeJob) -> Chosen:
    tokenizer = load_tokenizer(job.model, job.adapter.path if job.adapter else None)
    tokenizer.chat_template = job.chat_template
    if len(modes_of(tokenizer)) < 2:
        return Chosen(mode=None)
    return Chosen(mode=Mode(chat_template_kwargs=fitting_mode(job.rows, tokenizer), given_by="prefix"))


def library_problems(job: LibraryTablesJob) -> Problems:
    arguments = trl.DPOConfig if job.dpo else trl.SFTConfig
    with tempfile.TemporaryDirectory() as scratch:

        def training_config(**values: Any) -> Any:
            # The settings are validated as if for a CPU, so that a GPU's recipe can be checked on any machine.
            anywhere = {"output_dir": scratch, "use_cpu": True, "bf16": False, "fp16": False, "tf32": None}
            return arguments(**values | anywhere)

        libraries: dict[str, tuple[type, Callable[..., Any]]] = {
            "quantization": (BitsAndBytesConfig, BitsAndBytesConfig),
            "lora": (LoraConfig, LoraConfig),
            "training": (arguments, training_config),
        }
        found = [p for name, table in job.tables.items() for p in _table_problems(name, table, *libraries[name])]
    return Problems(problems=[*found, *_contradictions(job.tables)])


def _table_problems(name: str, table: dict[str, Any], config: type, build: Callable[..., Any]) -> Iterator[str]:
    types = _key_types(config)
    plausible = {}
    for key, value in table.items():
        path = f"{name}.{key}"
        if key not in types:
            yield f"{path}: unknown key{nearest(key, types)}"
        elif cause := _value_problem(path, value, types[key]):
            yield f"{path}: {cause}"
        else:
            plausible[key] = value
    # A library raises only its first error, so remove the key that causes each error and try again.
    while complaint := _library_error(build, plausible):
        without = {key: {k: v for k, v in plausible.items() if k != key} for key in plausible}
        culprit = next((key for key in reversed(without) if _library_error(build, without[key]) != complaint), None)
        if culprit is None:
            yield f"{name}: {complaint}"
            return
        hint = nearest(str(plausible[culprit]), re.findall(r"'(\w+)'", complaint.partition("select one of")[2]))
        yield f"{name}.{culprit}: " + (f'"{plausible[culprit]}" is not a valid choice{hint}' if hint else complaint)
        plausible = without[culprit]


def _key_types(config: type) -> dict[str, Any]:
    if config is BitsAndBytesConfig:  # This class has no annotations, and ignores unknown keys.
        parameters = inspect.signature(BitsAndBytesConfig).parameters.values()
        return {p.name: bool if isinstance(p.default, bool) else Any for p in parameters if p.default is not p.empty}
    types = {field.name: field.type for field in dataclasses.fields(config) if field.init}
    return types | (typing.get_type_hints(config) if config is LoraConfig else {})


def _value_problem(path: str, value: Any, kind: Any) -> str | None:
    if path in _NO_EFFECT and value is not False:
        return _NO_EFFECT[path]
    if path in _CHOICES and value not in _CHOICES[path]:
        return f"should be one of {', '.join(_CHOICES[path])}, not {value!r}"
    if path in _POSITIVE and not (type(value) is int and value > 0):
        return f"should be a whole number above zero, not {value!r}"
    if isinstance(value, dict):
        return None  # This is a nested config, which the library checks itself.
    if (path == "lora.lora_alpha" and type(value) is float) or re.fullmatch(r"pissa_niter_\d+", str(value)):
        return None  # PEFT's annotations are narrower than what it takes.
    try:
        TypeAdapter(kind, config=ConfigDict(arbitrary_types_allowed=True)).validate_python(value, strict=True)
    except ValidationError as error:
        return f"{error.errors()[0]['msg'].removeprefix('Input ')}, not {value!r}"
    except Exception:  # pydantic cannot read this annotation.
        return None
    return None


def _library_error(build: Callable[..., Any], values: dict[str, Any]) -> str | None:
    """Return the error that the library raises for these values, as one line, or None if it accepts them."""
    try:
        build(**values)
    except Exception as error:
        return " ".join(str(error).split())
    return None


def _contradictions(tables: dict[str, dict[str, Any]]) -> Iterator[str]:
    quantization, training = tables.get("quantization"), tables.get("training", {})
    if quantization and not (quantization.get("load_in_4bit") or quantization.get("load_in_8bit")):
        yield "quantization: set load_in_4bit or load_in_8bit, or leave the table out for 16-bit LoRA"
    if training.get("bf16") is True and training.get("fp16") is True:
        yield "training.fp16: at most one of bf16 and fp16 can be true"
