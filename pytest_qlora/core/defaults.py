"""Defaults for the settings that a recipe leaves out, chosen to suit the device."""

import math
from collections.abc import Mapping
from typing import Any, Literal

from pytest_qlora.core.recipe import Dtype, Recipe

DeviceKind = Literal["cpu", "cuda"]


def model_dtype(recipe: Recipe, device: DeviceKind, *, bf16: bool) -> Dtype:
    """Choose the dtype to load the base in. `bf16` says whether the GPU supports bfloat16.

    A CPU gets float32, because most CPUs only emulate 16-bit arithmetic, which is many times slower.
    """
    training = recipe.training or {}
    if recipe.base.dtype:
        return recipe.base.dtype
    if device == "cpu":
        return "float32"
    return "bfloat16" if bf16 and not training.get("fp16") else "float16"


def quantization_settings(recipe: Recipe, dtype: Dtype) -> dict[str, Any] | None:
    """Return the arguments for BitsAndBytesConfig. The compute dtype defaults to the model's, and not to float32."""
    if not recipe.quantization:
        return None
    compute = {"bnb_4bit_compute_dtype": dtype} if recipe.quantization.get("load_in_4bit") else {}
    return compute | recipe.quantization


def lora_settings(recipe: Recipe) -> dict[str, Any]:
    """Return the arguments for LoraConfig. PEFT's default rank and alpha are spelt out for the rank frontier."""
    return {"task_type": "CAUSAL_LM", "r": 8, "lora_alpha": 8} | (recipe.lora or {})


def training_settings(recipe: Recipe, device: DeviceKind, dtype: Dtype) -> dict[str, Any]:
    """Return the arguments for SFTConfig."""
    given = recipe.training or {}
    batch = given.get("per_device_train_batch_size", 8)
    settings = {
        "per_device_train_batch_size": batch,
        "per_device_eval_batch_size": batch,
        "max_length": 1024,
        "seed": 42,
        "report_to": "none",
        "bf16": dtype == "bfloat16" and not given.get("fp16"),
        "fp16": dtype == "float16" and not given.get("bf16"),
    } | given
    if device == "cpu":  # These overrides let a recipe that was written for a GPU run in CI.
        settings |= {"use_cpu": True, "fp16": False, "dataloader_pin_memory": False}
        settings.pop("tf32", None)
    return settings


def answers_only(training: Mapping[str, Any]) -> bool:
    """Whether prompts are left out of the loss."""
    return bool(training.get("completion_only_loss", True) or training.get("assistant_only_loss", False))


def total_steps(training: dict[str, Any], rows: float) -> int | None:
    """Count the run's optimizer steps as Trainer does. Return None if that needs the rows, and they are unknown."""
    if training.get("max_steps", -1) > 0:
        return int(training["max_steps"])
    batches = rows / training["per_device_train_batch_size"]
    batches = math.floor(batches) if training.get("dataloader_drop_last") else math.ceil(batches)
    per_epoch = math.ceil(batches / training.get("gradient_accumulation_steps", 1))
    return math.ceil(per_epoch * float(training.get("num_train_epochs", 3))) or None


def bf16_problems(recipe: Recipe, card: str) -> list[str]:
    """List a problem for each recipe key that asks for bfloat16, given a card that does not support it."""
    asked = {
        'base.dtype: {} has no bfloat16; use "float16"': recipe.base.dtype == "bfloat16",
        'quantization.bnb_4bit_compute_dtype: {} has no bfloat16; use "float16"': (
            (recipe.quantization or {}).get("bnb_4bit_compute_dtype") == "bfloat16"
        ),
        "training.bf16: {} has no bfloat16; set fp16 = true": (recipe.training or {}).get("bf16") is True,
    }
    return [f"{problem.format(card)}, or leave the key out" for problem, found in asked.items() if found]
