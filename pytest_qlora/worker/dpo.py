"""TRL's DPOTrainer learns from preference pairs, where a recipe has rows with one answer each."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from typing import Any
from unittest.mock import patch

from datasets import Dataset
from trl import DPOTrainer

from pytest_qlora.core.errors import BadInput
from pytest_qlora.data.encoding import IGNORED, Encoded


def pairs_for_dpo(train: Sequence[Encoded], evaluation: Sequence[Encoded]) -> AbstractContextManager[Any]:
    """In this block a DPOTrainer takes pairs as long as these rows, whatever data set it is given."""

    def prepare(trainer: Any, dataset: Any, tokenizer: Any, arguments: Any, name: str) -> Any:
        return Dataset.from_list([_pair(row) for row in (train if name == "train" else evaluation)])

    return _preparing_with(lambda _: prepare)


def refusing_rows_for_dpo() -> AbstractContextManager[Any]:
    def checked(prepare: Callable[..., Any]) -> Callable[..., Any]:
        def prepare_pairs(trainer: Any, dataset: Any, *args: Any) -> Any:
            if "chosen" not in next(iter(dataset)):
                raise BadInput(
                    "a DPO trainer needs preference pairs, and a recipe's rows have one answer each. `qlora plan` and "
                    "the memory ledger take it as it is; train with TRL, then judge with `qlora init --adapter`"
                )
            return prepare(trainer, dataset, *args)

        return prepare_pairs

    return _preparing_with(checked)


def _preparing_with(wrap: Callable[[Any], Any]) -> AbstractContextManager[Any]:
    return patch.object(DPOTrainer, "_prepare_dataset", wrap(DPOTrainer._prepare_dataset))


def _pair(row: Encoded) -> dict[str, list[int]]:
    ids = row["input_ids"]
    start = next((at for at, label in enumerate(row["labels"]) if at and label != IGNORED), 1)
    return {"prompt_ids": ids[:start], "chosen_ids": ids[start:], "rejected_ids": ids[start:][::-1]}
