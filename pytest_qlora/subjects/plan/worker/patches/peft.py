"""The patch that stops PEFT from writing a traced adapter's weights."""

from collections.abc import Iterator
from contextlib import AbstractContextManager
from typing import Any
from unittest.mock import patch

from pytest_qlora.subjects.plan.worker.tracer import Tracer


def patches(tracer: Tracer) -> Iterator[AbstractContextManager[Any]]:
    # Saving only copies the weights to the host, so it allocates nothing on the card.
    yield patch("peft.peft_model.safe_save_file", lambda *_, **__: None)
