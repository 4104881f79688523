"""Translating a LLaMA-Factory config."""

from typing import Any

from pytest_qlora.data.model_folder import read_settings
from pytest_qlora.drafting.base import quantization
from pytest_qlora.drafting.configs import shared
from pytest_qlora.drafting.configs.config import Config

IDENTIFYING_KEYS = (
    "stage",
    "finetuning_type",
    "cutoff_len",
    "lora_rank",
    "lora_target",
    "quantization_bit",
    "template",
    "dataset",
)
_ATTENTION = {"auto": None, "disabled": "eager", "fa2": "flash_attention_2", True: "flash_attention_2", False: None}
_INDEX = "dataset_info.json"
_USUAL_COLUMNS = {"prompt": "instruction", "query": "input", "response": "output"}


def translate(config: Config) -> tuple[str | None, str | None]:
    """Fill in the draft's tables from the config. Return the base and the revision that it names."""
    stage, method = config.take("stage", str, "sft"), config.take("finetuning_type", str, "lora")
    if stage not in ("sft", "pt"):
        shared.refuse_as_not_supervised(config, f"the {stage} stage")
    if method != "lora":
        config.refuse(f"its finetuning_type is {method}, and only LoRA is carried over")
    config.take("do_train")
    _quantization(config)
    _lora(config)
    _training(config, stage)
    _data(config)
    if (thinking := config.take("enable_thinking", bool)) is not None:
        config.put("base", chat_template_kwargs={"enable_thinking": thinking})
    attention = config.take("flash_attn", bool if isinstance(config.peek("flash_attn"), bool) else str)
    shared.carry_attention(config, "flash_attn", _ATTENTION.get(attention, attention))
    return config.take("model_name_or_path", str), config.take("model_revision", str)


def _quantization(config: Config) -> None:
    bits, method = config.take("quantization_bit", int), config.take("quantization_method", str, "bnb")
    kind, double = config.take("quantization_type", str, "nf4"), config.take("double_quantization", bool, True)
    config.draft.tables["quantization"] = quantization({None: "none", 8: "int8"}.get(bits, kind), double=double)
    if bits and method not in ("bnb", "bitsandbytes"):
        config.leave_out("quantization_method", "bitsandbytes is used instead")
    if bits not in (None, 4, 8):
        config.leave_out("quantization_bit", "bitsandbytes supports only 4 and 8 bits, so 4 is used instead")


def _lora(config: Config) -> None:
    rank, targets = config.take("lora_rank", int, 8), config.take_names("lora_target") or ["all"]
    config.put(
        "lora",
        r=rank,
        lora_alpha=config.take("lora_alpha", float) or 2 * rank,
        target_modules="all-linear" if targets == ["all"] else targets,
        modules_to_save=config.take_names("additional_target"),
        **config.take_all({"lora_dropout": float, "use_rslora": bool, "use_dora": bool}),
    )
    if config.take("pissa_init", bool):
        rounds = config.take("pissa_iter", int, 16)
        config.put("lora", init_lora_weights="pissa" if rounds == -1 else f"pissa_niter_{rounds}")


def _training(config: Config, stage: str) -> None:
    config.take("gradient_checkpointing")  # LLaMA-Factory turns checkpointing on whatever this key says.
    packing = [config.take("packing", bool, stage == "pt"), config.take("neat_packing", bool)]
    config.put(
        "training",
        per_device_train_batch_size=8,
        max_length=config.take("cutoff_len", int, 2048),
        packing=any(packing) or None,
        num_train_epochs=3,
        learning_rate=5e-5,
        lr_scheduler_type="linear",
        activation_checkpointing=not config.take("disable_gradient_checkpointing", bool),
        completion_only_loss=False if config.take("train_on_prompt", bool) else None,
    )
    config.put("training", **config.take_all(shared.TRAINER_ARGUMENTS))
    shared.carry_schedule(config, "optim")
    bf16 = [config.take("bf16", bool), config.take("pure_bf16", bool)]
    shared.carry_precision(config, bf16=any(bf16), fp16=config.take("fp16", bool, False))


def _data(config: Config) -> None:
    """Carry over the first data set. The config gives only its name, which is looked up in `dataset_info.json`."""
    names, folder = config.take_names("dataset"), config.take("dataset_dir", str, "data")
    if not names:
        return
    index = config.find_path(f"{folder}/{_INDEX}")
    entry = read_settings(index).get(names[0]) if index else None
    if index is None or not isinstance(entry, dict) or not (entry.get("file_name") or entry.get("hf_hub_url")):
        config.leave_out("dataset", f"no file or Hub id for it was found in {folder}/{_INDEX}")
        return
    if len(names) > 1:
        config.leave_out(f"dataset ({', '.join(names[1:])})", shared.ONE_SOURCE)
    path = entry.get("hf_hub_url") or index.parent / entry["file_name"]
    shared.carry_rows(config, str(path), subset=entry.get("subset"), split=entry.get("split"))
    config.put("data", columns=_columns(entry), system=config.take("default_system", str))
    for key in entry.keys() & {"folder", "num_samples", "tags"}:
        config.leave_out(f"{_INDEX}: {names[0]}.{key}")


def _columns(entry: dict[str, Any]) -> dict[str, Any]:
    """Return the recipe's `columns` for an entry of `dataset_info.json`.

    LLaMA-Factory reads only the columns that the entry names, and joins a prompt and its query with one line break.
    """
    given = entry.get("columns") or {}
    extras = {part: given[part] for part in ("system", "tools") if given.get(part)}
    if entry.get("formatting", "alpaca") != "alpaca":
        return {"messages": given.get("messages", "conversations")} | extras
    if given.keys() == {"prompt"}:
        return {"text": given["prompt"]}
    given = given or _USUAL_COLUMNS
    prompt = [given[part] for part in ("prompt", "query") if given.get(part)] or ["instruction"]
    parts = {"prompt": prompt if len(prompt) > 1 else prompt[0], "completion": given.get("response", "output")}
    return parts | extras | {"history": given.get("history")}
