"""Translating an axolotl config."""

from typing import Any

from pytest_qlora.data.reading.turns import TRAIN_FLAGS
from pytest_qlora.drafting.base import quantization
from pytest_qlora.drafting.configs import shared
from pytest_qlora.drafting.configs.config import Config

IDENTIFYING_KEYS = ("base_model", "sequence_len")
_LORA: dict[str, tuple[str, type]] = {
    "lora_r": ("r", int),
    "lora_alpha": ("lora_alpha", float),
    "lora_dropout": ("lora_dropout", float),
    "lora_fan_in_fan_out": ("fan_in_fan_out", bool),
    "lora_rank_pattern": ("rank_pattern", dict),
    "lora_alpha_pattern": ("alpha_pattern", dict),
    "peft_use_dora": ("use_dora", bool),
    "peft_use_rslora": ("use_rslora", bool),
    "peft_layers_to_transform": ("layers_to_transform", list),
    "peft_layers_pattern": ("layers_pattern", list),
    "peft_init_lora_weights": ("init_lora_weights", object),
    "peft_trainable_token_indices": ("trainable_token_indices", object),
    "peft_ensure_weight_tying": ("ensure_weight_tying", bool),
}
_AXOLOTL_ONLY_SCHEDULES = ("one_cycle", "rex", "log_sweep")
_ATTENTION = {"flash_attention": "flash_attention_2", "sdp_attention": "sdpa", "eager_attention": "eager"}


def translate(config: Config) -> tuple[str | None, str | None]:
    """Fill in the draft's tables from the config. Return the base and the revision that it names."""
    if method := config.take("rl"):
        shared.refuse_as_not_supervised(config, f"{method} training")
    if config.take("reward_model") or config.take("process_reward_model"):
        shared.refuse_as_not_supervised(config, "the training of a reward model")
    adapter = config.take("adapter", str)
    if adapter not in ("lora", "qlora"):
        config.refuse(f"its adapter is {adapter}, and only LoRA is carried over" if adapter else shared.NOT_LORA)
    _quantization(config, adapter)
    _lora(config)
    _training(config)
    _data(config)
    if mode := config.take("chat_template_kwargs", dict):
        config.put("base", chat_template_kwargs=mode)
    carried = config.take("attn_implementation", str)
    shared.carry_attention(config, "attn_implementation", carried)
    for key, implementation in _ATTENTION.items():
        if config.take(key, bool) and not carried:
            shared.carry_attention(config, key, implementation)
    return config.take("base_model", str), config.take("revision_of_model", str)


def _quantization(config: Config, adapter: str) -> None:
    four, eight = config.take("load_in_4bit", bool), config.take("load_in_8bit", bool)
    table = quantization("nf4" if adapter == "qlora" else "int8" if eight else "none")
    if four and adapter == "lora":
        config.leave_out("load_in_4bit", "axolotl ignores it unless the adapter is qlora")
    config.draft.tables["quantization"] = table
    if table:
        config.put("quantization", **config.take("bnb_config_kwargs", dict, {}))


def _lora(config: Config) -> None:
    config.put("lora", **{ours: config.take(theirs, kind) for theirs, (ours, kind) in _LORA.items()})
    # PEFT reads a single string as a regular expression, so it must not be split into a list.
    pattern = isinstance(config.peek("lora_target_modules"), str)
    targets = config.take("lora_target_modules") if pattern else config.take_names("lora_target_modules")
    if config.take("lora_target_linear", bool):
        if targets and (pattern or any("embed" in name or "head" in name for name in targets)):
            config.leave_out("lora_target_modules", '"all-linear" cannot be joined with other targets; list them all')
        targets = "all-linear"
    config.put(
        "lora",
        target_modules=targets,
        target_parameters=config.take_names("lora_target_parameters"),
        modules_to_save=config.take_names("lora_modules_to_save"),
    )


def _training(config: Config) -> None:
    micro_batch, total_batch = config.take("micro_batch_size", int, 1), config.take("batch_size", int)
    length, packing = config.take("sequence_len", int, 512), config.take("sample_packing", bool)
    schedule = config.take("lr_scheduler", str, "cosine")
    if schedule in _AXOLOTL_ONLY_SCHEDULES:
        config.leave_out("lr_scheduler", "transformers lacks that schedule, so cosine is used instead")
    if config.take("excess_length_strategy", str, "drop") != "truncate":
        config.draft.assumed.append(
            f"axolotl trains on no row over {length:,} tokens, but the recipe truncates such rows. "
            f"`qlora data --max-length {length}` lists them; remove them to train as axolotl does."
        )
    checkpointing = config.take("gradient_checkpointing", default=False)
    if isinstance(checkpointing, str):
        config.leave_out("gradient_checkpointing", "checkpointing is on, but without the offloading")
    if config.peek("tf32") == "auto":
        config.take("tf32")
    config.put(
        "training",
        per_device_train_batch_size=micro_batch,
        gradient_accumulation_steps=max(1, total_batch // micro_batch) if total_batch and micro_batch > 0 else None,
        max_length=length,
        packing=packing or None,
        pad_to_multiple_of=length if config.take("pad_to_sequence_len", bool, packing) else None,
        num_train_epochs=config.take("num_epochs", float, 1),
        lr_scheduler_type="cosine" if schedule in _AXOLOTL_ONLY_SCHEDULES else schedule,
        activation_checkpointing=bool(checkpointing),
        completion_only_loss=False if config.take("train_on_inputs", bool) else None,
    )
    config.put("training", **config.take_all(shared.ARGUMENTS))
    shared.carry_schedule(config, "optimizer", default_warmup=0.03)
    # axolotl's default for bf16 is "auto". The recipe's default is the same, so it need not be written.
    bf16 = [config.take("bf16"), config.take("bfloat16")]
    fp16 = [config.take("fp16"), config.take("float16")]
    shared.carry_precision(config, bf16=True in bf16, fp16=True in fp16 and "auto" not in bf16)


def _data(config: Config) -> None:
    sources = config.take("datasets", list, [])
    if not sources:
        return
    if not isinstance(sources[0], dict) or not isinstance(sources[0].get("path"), str):
        config.refuse("each of datasets should have a path")
    for at in range(1, len(sources)):
        config.leave_out(f"datasets[{at}]", shared.ONE_SOURCE)
    source = {key: value for key, value in sources[0].items() if value is not None}
    path, files = source.pop("path"), source.get("data_files")
    files = files[0] if isinstance(files, list) and len(files) == 1 else files
    if isinstance(files, str) and (local := next(filter(config.find_path, [f"{path}/{files}", files]), None)):
        path = local
        del source["data_files"]
    shared.carry_rows(
        config,
        path,
        subset=source.pop("name", None),
        split=source.pop("split", None),
        revision=source.pop("revision", None),
    )
    source.pop("ds_type", None)  # Our reader detects the file format itself.
    if source.get("message_field_training") in TRAIN_FLAGS:
        del source["message_field_training"]
    _columns(config, source)
    for key in source:
        config.leave_out(f"datasets[0].{key}")


def _columns(config: Config, source: dict[str, Any]) -> None:
    kind = source.pop("type", "chat_template")
    if kind == "completion":
        config.put("data", columns={"text": source.pop("field", "text")})
    elif isinstance(kind, dict):
        prompt = f"{{{kind.get('field_instruction') or 'instruction'}}}"
        prompt += f"\n\n{{{kind['field_input']}}}" if kind.get("field_input") else ""
        config.put("data", columns={"prompt": prompt, "completion": kind.get("field_output") or "output"})
    elif "field_messages" in source:
        config.put("data", columns={"messages": source.pop("field_messages")})
    if kind not in ("chat_template", "completion"):
        config.leave_out("datasets[0].type", "rows go through the base's chat template, not through this prompt format")
