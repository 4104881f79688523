"""What a trainer is built from."""

from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True)
class Setup:
    """The one argument of a `[trainer] build` function, which returns a `transformers.Trainer`."""

    model: Any
    """The base, loaded and quantized, with no adapter yet. Random generators are already seeded."""
    tokenizer: Any
    lora: Any
    """A `peft.LoraConfig`."""
    training: dict[str, Any]
    """Arguments for `trl.SFTConfig`. Pass them all on: probes set the steps, order and output folder here."""
    train_dataset: Any
    """A `datasets.Dataset` of `input_ids` and `labels`, not yet cut to `max_length`."""
    eval_dataset: Any
    """The same, or None."""
