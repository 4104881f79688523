"""Patches of TRL. A DPOTrainer prepares its data set inside its constructor, where no public hook reaches."""

from collections.abc import Sequence
from contextlib import AbstractContextManager
from typing import Any
from unittest.mock import patch

from datasets import Dataset
from trl import DPOTrainer

from pytest_qlora.core.errors import BadInput
from pytest_qlora.data.encoding import IGNORED, Encoded


def synthetic_dpo_pairs(train: Sequence[Encoded], evaluation: Sequence[Encoded]) -> AbstractContextManager[object]:
    """Make a DPOTrainer ignore its data set and use pairs as long as these rows, so that its memory can be measured."""

    def prepare(trainer: Any, dataset: Any, tokenizer: Any, arguments: Any, name: str) -> Any:
        return Dataset.from_list([_pair(row) for row in (train if name == "train" else evaluation)])

    return patch.object(DPOTrainer, "_prepare_dataset", prepare)


def requiring_dpo_pairs() -> AbstractContextManager[object]:
    """Make a DPOTrainer that is given no preference pairs raise BadInput with advice, in place of TRL's own error."""
    original = DPOTrainer._prepare_dataset

    def prepare(trainer: Any, dataset: Any, *args: Any) -> Any:
        if "chosen" not in next(iter(dataset)):
            raise BadInput(
                "a DPO trainer needs preference pairs, and a recipe's rows have one answer each. `qlora plan` and "
                "the memory ledger work without pairs. To judge the adapter, train it with TRL and run "
                "`qlora init --adapter`"
            )
        return original(trainer, dataset, *args)

    return patch.object(DPOTrainer, "_prepare_dataset", prepare)


def _pair(row: Encoded) -> dict[str, list[int]]:
    """Turn a row into a pair whose rejected answer is the row's answer reversed."""
    ids = row["input_ids"]
    start = next((at for at, label in enumerate(row["labels"]) if at and label != IGNORED), 1)
    return {"prompt_ids": ids[:start], "chosen_ids": ids[start:], "rejected_ids": ids[start:][::-1]}
