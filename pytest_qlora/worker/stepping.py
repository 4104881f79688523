"""Taking steps of our own choosing with a user's trainer."""

import contextlib
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

from pytest_qlora.data.encoding import IGNORED
from pytest_qlora.worker.window import synthetic_rows

T = TypeVar("T")

Pass = Callable[[Sequence[int]], Any]
"""One forward and backward pass over rows of these lengths. It returns the collated batch."""


class _Finished(BaseException):
    """Not an Exception, which a trainer might swallow."""


def inside_training(trainer: Any, work: Callable[[Pass], T]) -> T:
    """Run `work` in place of the first step: only by then are autocast, checkpointing and the optimizer set up."""
    step, results = trainer.training_step, []

    def first_step(model: Any, *_: Any, **__: Any) -> None:
        def one_pass(lengths: Sequence[int]) -> Any:
            batch = trainer.data_collator(synthetic_rows(lengths, trainer.model.config))
            step(model, batch, (batch["labels"] != IGNORED).sum().to(trainer.args.device))
            return batch

        results.append(work(one_pass))
        raise _Finished

    trainer.training_step = first_step
    with contextlib.suppress(_Finished):
        trainer.train()
    return results[0]
