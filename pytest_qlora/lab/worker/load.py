"""Loading the base, in the right transformers class, and its tokenizer."""

import copy
import math
from contextlib import nullcontext
from pathlib import Path
from typing import Any

import torch
import transformers
from peft import LoraConfig, get_peft_model
from tokenizers import Tokenizer, models
from transformers import (
    MODEL_FOR_CAUSAL_LM_MAPPING,
    MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING,
    AutoConfig,
    AutoModelForCausalLM,
    AutoTokenizer,
    BitsAndBytesConfig,
    PreTrainedTokenizerFast,
)

from pytest_qlora.core.errors import BadInput, CannotMeasure
from pytest_qlora.data.base_files import has_tokenizer
from pytest_qlora.data.model_folder import chat_template_of, declared_stop_tokens, end_tokens
from pytest_qlora.data.templating import stop_the_clock
from pytest_qlora.lab.jobs import ModelSpec
from pytest_qlora.lab.worker.patches.bitsandbytes import disable_cpu_repacking
from pytest_qlora.lab.worker.patches.torch import faster_bucketize

_TEXT_PART = {r"^language_model\.": "", r"^model\.language_model\.": "model."}
"""Maps the keys of a multimodal base's language model to the keys of a text-only class."""


def load_base(spec: ModelSpec) -> Any:
    if spec.only_on_a_server:
        raise CannotMeasure(
            "this needs the base's weights, which are not on this machine; download them, or waive the contract"
        )
    kind, options = class_and_options(load_config(spec), spec.model_class)
    options |= {"use_kernels": True} if spec.use_kernels else {}
    if spec.quantization:
        options["quantization_config"] = BitsAndBytesConfig(**spec.quantization)
    with faster_bucketize() if spec.device == "cpu" else nullcontext():
        model, info = kind.from_pretrained(
            spec.folder.path,
            dtype=getattr(torch, spec.dtype),
            device_map={"": 0 if spec.device == "cuda" else "cpu"},
            attn_implementation=spec.attn_implementation,
            trust_remote_code=spec.trust_remote_code,
            use_safetensors=True,
            output_loading_info=True,
            **options,
        )
    if missing := sorted(info["missing_keys"]):
        raise BadInput(f"the base's files lack {len(missing)} of its weights, such as {missing[0]}")
    disable_cpu_repacking(model)
    return model


def load_config(spec: ModelSpec) -> Any:
    return AutoConfig.from_pretrained(spec.folder.path, trust_remote_code=spec.trust_remote_code)


def positions_of(config: Any) -> float:
    """Return the model's context length: the most tokens that a prompt and its reply may have together."""
    return getattr(config.get_text_config(), "max_position_embeddings", math.inf)


def weightless_model(config: Any, name: str | None, trust_remote_code: bool, **options: Any) -> Any:
    """Build the base on the meta device, with shapes but no weights. `name` chooses its class."""
    config = copy.deepcopy(config)
    kind, needed = class_and_options(config, name)
    with torch.device("meta"):
        if kind is AutoModelForCausalLM:
            return kind.from_config(config, trust_remote_code=trust_remote_code, **options)
        return kind._from_config(needed.get("config", config), **options)


def weightless_adapted_model(spec: ModelSpec, lora: dict[str, Any]) -> Any:
    """Build the base with LoRA attached on the meta device, with shapes but no weights."""
    base = weightless_model(load_config(spec), spec.model_class, spec.trust_remote_code)
    with torch.device("meta"):
        return get_peft_model(base, LoraConfig(**lora))


def class_and_options(config: Any, name: str | None) -> tuple[Any, dict[str, Any]]:
    """Return the text-only class called `name`, or else the base's own, and the arguments for its `from_pretrained`."""
    kind = next((kind for kind in text_classes(config) if kind.__name__ == name), None)
    if kind is None:
        return own_class(config), {}
    if kind is MODEL_FOR_CAUSAL_LM_MAPPING.get(type(config), None):
        return AutoModelForCausalLM, {}
    return kind, {"config": config.get_text_config(), "key_mapping": _TEXT_PART}


def own_class(config: Any) -> Any:
    """Return the class that a server would load the base in, which is the class that its config names."""
    if _text_config(config) is None:
        return AutoModelForCausalLM
    named = (getattr(transformers, name, None) for name in config.architectures or ())
    usual = MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING.get(type(config), AutoModelForCausalLM)
    return next((kind for kind in named if kind and kind.can_generate()), usual)


def text_classes(config: Any) -> list[Any]:
    """Return the classes that load only the language model of a multimodal base."""
    if (text := _text_config(config)) is None:
        return []
    found = (MODEL_FOR_CAUSAL_LM_MAPPING.get(type(part), None) for part in (config, text))
    return [kind for kind in dict.fromkeys(found) if kind and kind is not own_class(config)]


def _text_config(config: Any) -> Any | None:
    """Return the config of a multimodal base's language model, or None if the base is not multimodal."""
    text = None if config.is_encoder_decoder else config.get_text_config()
    return None if text is config else text


def load_tokenizer(spec: ModelSpec, adapter: Path | None = None) -> Any:
    """Load the adapter's tokenizer if it ships one, because that is what will be served. Otherwise load the base's."""
    folder = adapter if adapter and has_tokenizer(adapter) else spec.folder.path
    if not has_tokenizer(folder):
        raise BadInput("the base has no tokenizer files")
    tokenizer = AutoTokenizer.from_pretrained(folder, trust_remote_code=spec.trust_remote_code)
    if tokenizer.pad_token is None:
        tokenizer.pad_token = tokenizer.eos_token
    # A multimodal base may keep its chat template in the processor's files.
    tokenizer.chat_template = tokenizer.chat_template or chat_template_of(folder) or None
    stop_the_clock(tokenizer, spec.template_date)
    return tokenizer


def stop_tokens_of(spec: ModelSpec, adapter: Path | None, tokenizer: Any) -> list[int]:
    """Return the ids that end a reply, according to the base, the adapter's generation config and the tokenizer."""
    shipped = end_tokens(adapter / "generation_config.json") if adapter else []
    return sorted({*declared_stop_tokens(spec.folder.path), *shipped, tokenizer.eos_token_id} - {None})


def padding_tokenizer(spec: ModelSpec) -> Any:
    """Return a tokenizer for padding rows of token ids: the base's if it has one, or else a stand-in."""
    return load_tokenizer(spec) if has_tokenizer(spec.folder.path) else stand_in_tokenizer()


def stand_in_tokenizer() -> Any:
    """Build a minimal tokenizer, which can only pad rows that are already token ids."""
    vocabulary = models.WordLevel({"<pad>": 0, "<eos>": 1, "<unk>": 2}, unk_token="<unk>")
    return PreTrainedTokenizerFast(tokenizer_object=Tokenizer(vocabulary), pad_token="<pad>", eos_token="<eos>")
