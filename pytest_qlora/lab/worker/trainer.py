"""Building the user's trainer. Every training, and every measurement of a training, builds it here."""

import copy
import gc
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from datasets import Dataset
from peft import LoraConfig
from transformers import PreTrainedConfig, Trainer, set_seed

from pytest_qlora.core.defaults import answers_only
from pytest_qlora.core.errors import BadInput
from pytest_qlora.core.rows import Row
from pytest_qlora.core.units import GiB
from pytest_qlora.core.usercode import Setup, load_function
from pytest_qlora.data.base_files import has_tokenizer
from pytest_qlora.data.encoding import BatchEncoder, Encoded, batches
from pytest_qlora.data.templating import stop_the_clock
from pytest_qlora.lab.jobs import ModelSpec, PinnedRows, TrainerSpec
from pytest_qlora.lab.worker.cpu import dequantize_once
from pytest_qlora.lab.worker.load import load_base, load_tokenizer, stand_in_tokenizer
from pytest_qlora.lab.worker.patches.trl import requiring_dpo_pairs, synthetic_dpo_pairs

BRIEF = {"save_strategy": "no", "eval_strategy": "no", "load_best_model_at_end": False, "report_to": "none"}
"""Settings for a training that is only a measurement, so that it saves, evaluates and reports nothing."""

_APPLIED_TO_THE_ROWS = ("assistant_only_loss", "completion_only_loss", "chat_template_path", "eos_token", "pad_token")
"""Keys of `[training]` that take effect when the rows are tokenized, and are not passed to the trainer."""
_HARMLESS_CONFIG_KEYS = re.compile(
    r"_.*|.*_token_id|.*(drop|dropout|dropout_prob|_version|_loss_coef)|(output|return|use_cache).*|loss_type|dtype"
    r"|architectures|pretraining_tp|quantization_config|vocab_size|max_position_embeddings|gradient_checkpointing"
    r"|tie_word_embeddings|.*jitter.*"
)
"""Keys of the base's config that a trainer may change, since they concern only training, loading or the vocabulary."""
_LENGTH_SAMPLE = 1000
_NOT_OVERRIDABLE = ("per_device_train_batch_size", "gradient_accumulation_steps", "max_steps")
"""Keys of `[training]` that the user's trainer must not override."""
_loaded_bases: dict[str, Any] = {}
"""By serialized ModelSpec, the small bases that `fresh_base` has loaded and hands out copies of."""


def build_trainer(
    spec: TrainerSpec,
    model: Any,
    tokenizer: Any,
    train: Sequence[Encoded],
    evaluation: Sequence[Encoded] | None,
    output: Path,
    *,
    only_shapes: bool = False,
) -> Any:
    """Call the user's function that builds the trainer, and check that the trainer follows the recipe.

    `only_shapes` says that only the rows' lengths matter, as when memory is measured.
    """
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
    original = model.config.get_text_config().to_dict()
    with synthetic_dpo_pairs(train, evaluation or train) if only_shapes else requiring_dpo_pairs():
        trainer = build(setup)
    if not isinstance(trainer, Trainer):
        raise BadInput(f"{spec.build.reference} returned {type(trainer).__name__}, not a transformers.Trainer")
    _require_same_base(spec, original, trainer.model)
    for key in _NOT_OVERRIDABLE:
        if key in settings and getattr(trainer.args, key) != settings[key]:
            raise BadInput(
                f"{spec.build.reference} was given {key} = {settings[key]} but uses {getattr(trainer.args, key)}; "
                "pass `setup.training` on to the trainer's arguments, and set the value in [training]"
            )
    return trainer


def fresh_trainer(
    model: ModelSpec, spec: TrainerSpec, rows: Sequence[Row], output: Path, validation: Sequence[Row] | None = None
) -> Any:
    """Build the user's trainer on a fresh base. The trainer writes only to `output`, and uploads nothing."""
    spec = spec.with_training(**BRIEF, push_to_hub=False, eval_on_start=False)
    tokenizer = training_tokenizer(model, spec)
    encoded = encode_rows(rows, tokenizer, spec)
    held_out = encode_rows(validation, tokenizer, spec) if validation else None
    trainer = build_trainer(spec, fresh_base(model), tokenizer, encoded, held_out, output)
    dequantize_once(trainer.model)
    trainer.args.output_dir = str(output)
    return trainer


def fresh_base(spec: ModelSpec) -> Any:
    """Return a base that nothing has changed yet.

    Quantizing is slow on a CPU, so there a small base is loaded once and copied. A GPU has no room for a copy.
    """
    if spec.device == "cuda":
        gc.collect()  # A trainer has reference cycles, which would keep the previous base on the card.
        torch.cuda.empty_cache()
    key = spec.model_dump_json()
    if key not in _loaded_bases:
        model = load_base(spec)
        if spec.device != "cpu" or (spec.quantization or {}).get("load_in_8bit") or model.get_memory_footprint() > GiB:
            gc.collect()
            return model
        _loaded_bases[key] = model
    return copy.deepcopy(_loaded_bases[key])


def training_tokenizer(model: ModelSpec, spec: TrainerSpec) -> Any:
    """Load the base's tokenizer with the chat template and the special tokens that `[training]` sets."""
    tokenizer = load_tokenizer(model)
    tokenizer.padding_side = "right"
    if spec.chat_template is not None:
        tokenizer.chat_template = spec.chat_template
        stop_the_clock(tokenizer, model.template_date)
    for key in ("eos_token", "pad_token"):
        if token := spec.training.get(key):
            if token not in tokenizer.get_vocab():
                raise BadInput(f'training.{key}: "{token}" is not in the base\'s vocabulary')
            setattr(tokenizer, key, token)
    return tokenizer


def encode_rows(rows: Sequence[Row], tokenizer: Any, spec: TrainerSpec) -> list[Encoded]:
    encode, masked = BatchEncoder(tokenizer), answers_only(spec.training)
    tokenized = (each for batch in batches(rows) for each in encode(batch))
    return [Encoded(input_ids=row.ids, labels=row.labels if masked else row.ids) for row in tokenized]


def tokenizer_and_lengths(model: ModelSpec, spec: TrainerSpec, rows: PinnedRows | None) -> tuple[Any, list[int]]:
    """Return the tokenizer, and the token counts of an evenly spaced sample of the rows.

    Memory can be measured without rows or tokenizer files, so the list may be empty and the tokenizer a stand-in.
    """
    if not has_tokenizer(model.folder.path):
        return stand_in_tokenizer(), []
    tokenizer, every = training_tokenizer(model, spec), rows.read() if rows else []
    sample = encode_rows(every[:: max(1, len(every) // _LENGTH_SAMPLE)], tokenizer, spec)
    return tokenizer, [len(row["input_ids"]) for row in sample]


def is_paged(trainer: Any) -> bool:
    return "paged" in trainer.args.optim.value or getattr(trainer.optimizer, "is_paged", False)


def optimizer_state_bytes(trainer: Any) -> int:
    """Calculate the size of the optimizer's state, assuming Adam or a similar optimizer."""
    name = trainer.args.optim.value
    fixed = 1 if "8bit" in name else 4 if "32bit" in name or is_paged(trainer) else None
    trainable = [parameter for parameter in trainer.model.parameters() if parameter.requires_grad]
    return (3 if "ademamix" in name else 2) * sum(p.numel() * (fixed or p.element_size()) for p in trainable)


def has_rows(trainer: Any) -> bool:
    return not hasattr(trainer.train_dataset, "__len__") or len(trainer.train_dataset) > 0


def require_rows(trainer: Any) -> None:
    if not has_rows(trainer):
        raise BadInput("the trainer dropped every row: none has an answer within training.max_length")


def _require_same_base(spec: TrainerSpec, original: dict[str, Any], model: Any) -> None:
    """Raise BadInput if building the trainer changed what the base computes. `original` is its config from before.

    An adapter does not store the base's config, so it would be served on a different model than it was trained on:
    https://github.com/huggingface/peft/issues/1916
    """
    now = (
        model.config.get_text_config().to_dict() if isinstance(getattr(model, "config", None), PreTrainedConfig) else {}
    )
    for key in sorted(original.keys() & now.keys()):
        if now[key] != original[key] and not _HARMLESS_CONFIG_KEYS.fullmatch(key):
            raise BadInput(
                f"{spec.build.reference} changes the base's {key} from {original[key]!r:.100} to {now[key]!r:.100}, "
                "which an adapter does not store; save the changed base as a folder, and name that in [base]"
            )
