"""Building the user's trainer. Every training and every probe goes through here."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from datasets import Dataset
from peft import LoraConfig
from transformers import Trainer, set_seed

from pytest_qlora.core.defaults import answers_only
from pytest_qlora.core.errors import BadInput
from pytest_qlora.core.jobs.job import ModelSpec, PinnedRows, TrainerSpec
from pytest_qlora.core.rows import Row
from pytest_qlora.core.setup import Setup
from pytest_qlora.core.usercode import load_function
from pytest_qlora.data.base_files import has_tokenizer
from pytest_qlora.data.encoding import Encoded, encode_row
from pytest_qlora.worker.load import load_tokenizer, stand_in_tokenizer

BRIEF = {"save_strategy": "no", "eval_strategy": "no", "load_best_model_at_end": False, "report_to": "none"}
"""Settings for a training that is only a measurement."""

_APPLIED_TO_THE_ROWS = ("assistant_only_loss", "completion_only_loss", "chat_template_path", "eos_token", "pad_token")
_LENGTH_SAMPLE = 1000
_SHAPE_THE_RUN = ("per_device_train_batch_size", "gradient_accumulation_steps", "max_steps")


def training_tokenizer(model: ModelSpec, spec: TrainerSpec) -> Any:
    tokenizer = load_tokenizer(model)
    tokenizer.padding_side = "right"
    if spec.chat_template is not None:
        tokenizer.chat_template = spec.chat_template
    for key in ("eos_token", "pad_token"):
        if token := spec.training.get(key):
            if token not in tokenizer.get_vocab():
                raise BadInput(f'training.{key}: "{token}" is not in the base\'s vocabulary')
            setattr(tokenizer, key, token)
    return tokenizer


def encode_rows(rows: Sequence[Row], tokenizer: Any, spec: TrainerSpec) -> list[Encoded]:
    return [encode_row(row, tokenizer, answers_only=answers_only(spec.training)) for row in rows]


def tokenizer_and_lengths(model: ModelSpec, spec: TrainerSpec, rows: PinnedRows | None) -> tuple[Any, list[int]]:
    """The lengths of an even sample of the rows. Measuring memory needs neither rows nor a real tokenizer."""
    if not has_tokenizer(model.folder.path):
        return stand_in_tokenizer(), []
    tokenizer, every = training_tokenizer(model, spec), rows.read() if rows else []
    sample = encode_rows(every[:: max(1, len(every) // _LENGTH_SAMPLE)], tokenizer, spec)
    return tokenizer, [len(row["input_ids"]) for row in sample]


def build_trainer(
    spec: TrainerSpec,
    model: Any,
    tokenizer: Any,
    train: Sequence[Encoded],
    evaluation: Sequence[Encoded] | None,
    output: Path,
) -> Any:
    settings = {key: value for key, value in spec.training.items() if key not in _APPLIED_TO_THE_ROWS}
    settings |= {"output_dir": str(output), "disable_tqdm": True}
    build = load_function(spec.build.reference, spec.build.root)
    set_seed(settings["seed"])  # LoRA's A matrices are drawn before a Trainer would apply its seed.
    setup = Setup(
        model=model,
        tokenizer=tokenizer,
        lora=LoraConfig(**spec.lora),
        training=dict(settings),
        train_dataset=Dataset.from_list(list(train)),
        eval_dataset=Dataset.from_list(list(evaluation)) if evaluation else None,
    )
    trainer = build(setup)
    if not isinstance(trainer, Trainer):
        raise BadInput(f"{spec.build.reference} returned {type(trainer).__name__}, not a transformers.Trainer")
    for key in _SHAPE_THE_RUN:
        if key in settings and getattr(trainer.args, key) != settings[key]:
            raise BadInput(
                f"{spec.build.reference} was given {key} = {settings[key]} but uses {getattr(trainer.args, key)}; "
                "pass `setup.training` on to the trainer's arguments, and set the value in [training]"
            )
    return trainer


def is_paged(trainer: Any) -> bool:
    return "paged" in trainer.args.optim.value or getattr(trainer.optimizer, "is_paged", False)


def optimizer_state_bytes(trainer: Any) -> int:
    """By arithmetic, for Adam and its like."""
    name = trainer.args.optim.value
    fixed = 1 if "8bit" in name else 4 if "32bit" in name or is_paged(trainer) else None
    trainable = [parameter for parameter in trainer.model.parameters() if parameter.requires_grad]
    return (3 if "ademamix" in name else 2) * sum(p.numel() * (fixed or p.element_size()) for p in trainable)
