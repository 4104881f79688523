"""`qlora health`: judge the log of a training run that happened elsewhere."""

from pathlib import Path
from typing import Annotated

import typer

from pytest_qlora.cli._output import JsonOption, finish
from pytest_qlora.core.errors import BadInput


def register(app: typer.Typer) -> None:
    app.command()(health)


def health(
    state: Annotated[Path, typer.Argument(help="A trainer_state.json, or a trainer's output folder.")],
    max_grad_norm: Annotated[
        float, typer.Option(min=0, help="The max_grad_norm that the run used. Its log does not record it.")
    ] = 1.0,
    as_json: JsonOption = False,
) -> None:
    """Judge a training run by its trainer_state.json."""
    from pytest_qlora.subjects.training.checks import trains_healthily
    from pytest_qlora.subjects.training.measure import STATE, find_state, read_history

    if (file := find_state(state) if state.is_dir() else state) is None:
        raise BadInput(f"{state} has no {STATE}, and no checkpoint with one")
    verdict = trains_healthily(read_history(file, max_grad_norm), validation_rise=0.10, slowdown=2)
    finish(verdict, as_json=as_json)
