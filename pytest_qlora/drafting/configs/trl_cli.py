"""Translating a config of `trl sft`, or of a script that uses TRL's argument parser."""

from pytest_qlora.drafting.base import quantization
from pytest_qlora.drafting.configs import shared
from pytest_qlora.drafting.configs.config import Config

IDENTIFYING_KEYS = ("model_name_or_path", "use_peft", "dataset_name")
_KEYS_OF_OTHER_TRAINERS = ("beta", "reward_funcs", "num_generations", "max_prompt_length", "max_completion_length")
_SFT_ARGUMENTS: dict[str, type] = {
    "packing": bool,
    "packing_strategy": str,
    "padding_free": bool,
    "pad_to_multiple_of": object,
    "completion_only_loss": bool,
    "assistant_only_loss": bool,
    "activation_offloading": bool,
    "eos_token": str,
    "pad_token": str,
    "loss_type": str,
}


def translate(config: Config) -> tuple[str | None, str | None]:
    """Fill in the draft's tables from the config. Return the base and the revision that it names."""
    if config.has_any(_KEYS_OF_OTHER_TRAINERS):
        shared.refuse_as_not_supervised(config, "preference or reinforcement training")
    if not config.take("use_peft", bool):
        config.refuse(f"without use_peft {shared.NOT_LORA}")
    _quantization(config)
    _lora(config)
    _training(config)
    _data(config)
    dtypes = [config.take("dtype", str), config.take("torch_dtype", str), "float32"]
    dtype = next(filter(None, dtypes))
    config.put("base", dtype=None if dtype == "auto" else dtype)
    shared.carry_attention(config, "attn_implementation", config.take("attn_implementation", str))
    return config.take("model_name_or_path", str), config.take("model_revision", str)


def _quantization(config: Config) -> None:
    four, eight = config.take("load_in_4bit", bool), config.take("load_in_8bit", bool)
    kind, double = config.take("bnb_4bit_quant_type", str, "nf4"), config.take("use_bnb_nested_quant", bool, False)
    config.draft.tables["quantization"] = quantization(kind if four else "int8" if eight else "none", double=double)
    if four:
        config.put("quantization", **config.take_all({"bnb_4bit_quant_storage": str}))


def _lora(config: Config) -> None:
    if (task := config.take("lora_task_type", str, "CAUSAL_LM")) != "CAUSAL_LM":
        shared.refuse_as_not_supervised(config, f"a {task} task")
    is_string = isinstance(config.peek("lora_target_modules"), str)
    targets = [config.take("lora_target_modules")] if is_string else config.take_names("lora_target_modules")
    config.put(
        "lora",
        r=config.take("lora_r", int, 16),
        lora_alpha=config.take("lora_alpha", float, 32),
        lora_dropout=config.take("lora_dropout", float, 0.05),
        target_modules=targets[0] if targets and len(targets) == 1 else targets,  # TRL unwraps a list of one too.
        target_parameters=config.take_names("lora_target_parameters"),
        modules_to_save=config.take_names("lora_modules_to_save"),
        **config.take_all({"use_rslora": bool, "use_dora": bool}),
    )


def _training(config: Config) -> None:
    from_older_keys = config.take("max_seq_length", int, 1024), config.take("gradient_checkpointing", bool, True)
    config.put(
        "training",
        per_device_train_batch_size=8,
        max_length=config.take("max_length", int, from_older_keys[0]),
        num_train_epochs=3,
        learning_rate=2e-5,
        activation_checkpointing=config.take("activation_checkpointing", bool, from_older_keys[1]),
    )
    config.put("training", **config.take_all(shared.TRAINER_ARGUMENTS | _SFT_ARGUMENTS | {"bf16": bool, "fp16": bool}))
    # TRL trains in bf16 by default, whatever dtype the base is loaded in.
    if not config.draft.tables["training"].get("fp16"):
        config.draft.tables["training"].setdefault("bf16", True)
    shared.carry_schedule(config, "optim")
    if config.draft.tables["training"].keys().isdisjoint({"completion_only_loss", "assistant_only_loss"}):
        config.draft.notes.append(
            "The recipe supervises only answers. On rows of `messages` TRL supervises every turn; "
            "to do the same, set completion_only_loss = false in [training]."
        )


def _data(config: Config) -> None:
    path, subset = config.take("dataset_name", str), config.take("dataset_config", str)
    split, key = config.take("dataset_train_split", str), "datasets"
    sources = config.take(key, list)
    if sources is None:  # The Alignment Handbook's configs list them under `dataset_mixture`.
        key, mixture = "dataset_mixture.datasets", config.take("dataset_mixture", dict, {})
        sources = mixture.pop("datasets", None)
        for other in mixture:
            config.leave_out(f"dataset_mixture.{other}")
    if sources:
        if not isinstance(sources, list) or not isinstance(sources[0], dict):
            config.refuse(f"each of {key} should have a path")
        first = dict(sources[0])
        path, split = first.pop("path", None) or first.pop("id", None), first.pop("split", None)
        subset = first.pop("name", None) or first.pop("config", None)
        if isinstance(first.get("data_files"), str) and config.find_path(first["data_files"]):
            path = first.pop("data_files")
        for other in first:
            config.leave_out(f"{key}[0].{other}")
        for at in range(1, len(sources)):
            config.leave_out(f"{key}[{at}]", shared.ONE_SOURCE)
    if path:
        shared.carry_rows(config, str(path), subset=subset, split=split)
        if (column := config.take("dataset_text_field", str, "text")) != "text":
            config.put("data", columns={"text": column})
