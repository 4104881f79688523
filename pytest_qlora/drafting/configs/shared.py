"""Translating the settings that all three trainers share, because they pass them to transformers and datasets."""

import importlib.util
from pathlib import Path
from typing import Any

from pytest_qlora.data.reading.arrow_records import hub_reference
from pytest_qlora.drafting.configs.config import Config
from pytest_qlora.drafting.draft import path_in_recipe

NOT_LORA = "it is a full fine-tune, and only LoRA adapters are judged"
ONE_SOURCE = "[data] takes one source, so only the first is used; join them into one file"
ARGUMENTS: dict[str, type] = {
    "max_steps": int,
    "gradient_accumulation_steps": int,
    "learning_rate": float,
    "lr_scheduler_kwargs": dict,
    "weight_decay": float,
    "adam_beta1": float,
    "adam_beta2": float,
    "adam_epsilon": float,
    "max_grad_norm": float,
    "neftune_noise_alpha": float,
    "seed": int,
    "dataloader_drop_last": bool,
    "tf32": bool,
}
"""The keys of TrainingArguments that affect the result and have the same name in all three trainers."""
TRAINER_ARGUMENTS: dict[str, type] = ARGUMENTS | {
    "per_device_train_batch_size": int,
    "num_train_epochs": float,
    "lr_scheduler_type": str,
    "optim_args": str,
    "label_smoothing_factor": float,
    "data_seed": int,
    "train_sampling_strategy": str,
}
"""`ARGUMENTS`, and the further keys that LLaMA-Factory and TRL take under their TrainingArguments names."""
_RETIRED_OPTIMIZERS = {"adamw_hf": "adamw_torch"}
_THIRD_PARTY_OPTIMIZERS = ("optimi_", "ao_", "adopt_", "came_", "muon", "dion", "flash_", "q_galore")


def refuse_as_not_supervised(config: Config, what: str) -> None:
    config.refuse(
        f"it is {what}, and only supervised fine-tuning can be reproduced here; "
        "judge its result with `qlora init --adapter DIR`"
    )


def carry_schedule(config: Config, optimizer_key: str, default_warmup: float | None = None) -> None:
    """Carry over the optimizer, the warm-up and the order of rows, under the names that current transformers uses."""
    optimizer = config.take(optimizer_key, str)
    if optimizer and optimizer.startswith(_THIRD_PARTY_OPTIMIZERS):
        config.leave_out(optimizer_key, "transformers lacks that optimizer, so AdamW is used instead")
    else:
        config.put("training", optim=_RETIRED_OPTIMIZERS.get(optimizer, optimizer))
    # transformers reads a `warmup_steps` below 1 as a share of the run, so a ratio goes into the same key.
    steps, share = config.take("warmup_steps", float), config.take("warmup_ratio", float)
    config.put("training", warmup_steps=default_warmup if steps is None and share is None else steps or share or 0)
    if config.take("group_by_length", bool):
        config.put("training", train_sampling_strategy="group_by_length")


def carry_attention(config: Config, key: str, implementation: str | None) -> None:
    flash = implementation == "flash_attention_2" and importlib.util.find_spec("flash_attn")
    if flash or implementation in (None, "eager", "sdpa"):
        config.put("base", attn_implementation=implementation)
    else:
        config.leave_out(key, "that attention kernel is not installed here, so transformers chooses one")


def carry_precision(config: Config, *, bf16: bool, fp16: bool) -> None:
    """Set the dtype of both the base and the training, for trainers that use one setting for the two."""
    if bf16 or fp16:
        config.put("base", dtype="bfloat16" if bf16 else "float16")
        config.put("training", **{"bf16" if bf16 else "fp16": True})


def carry_rows(config: Config, path: str, *, subset: Any = None, split: Any = None, revision: Any = None) -> None:
    """Set `[data] train` to a Hub data set or a local file. Add a to-do if `path` is neither."""
    found, draft = config.find_path(path), config.draft
    if found is None and hub_reference(path, Path.cwd()):
        location = path + "".join(
            f"{sign}{part}" for sign, part in zip("/@:", (subset, revision, split), strict=True) if part
        )
    else:
        location = path_in_recipe(draft.folder, found or Path(path))
        if found is None or not found.is_file():
            draft.to_do.append(f"Set [data] train to one file of training rows: {path} is not a file on this machine.")
    config.put("data", train=location)
