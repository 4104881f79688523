"""`qlora compare`: score checkpoints and baselines on the same rows."""

from pathlib import Path
from typing import Annotated

import typer

from pytest_qlora import api
from pytest_qlora.cli._options import (
    Against,
    Base,
    Column,
    Encoding,
    FewShot,
    QuantizationOption,
    Scorer,
    System,
    Train,
    columns_of,
)
from pytest_qlora.cli._output import JsonOption, save, show
from pytest_qlora.core.errors import BadInput


def register(app: typer.Typer) -> None:
    app.command()(compare)


def compare(
    adapters: Annotated[
        list[Path], typer.Argument(metavar="ADAPTER...", help="Adapters, or a trainer's output folder.")
    ],
    task: Annotated[
        str, typer.Option(metavar="FILE", help="The rows to score, with answers. Keep different rows for the gate.")
    ],
    against: Against = None,
    few_shot: FewShot = None,
    instructions: Annotated[
        str | None, typer.Option(help="The instructions for --few-shot. By default they are made from the task.")
    ] = None,
    train: Train = None,
    scorer: Scorer = None,
    column: Column = None,
    system: System = None,
    encoding: Encoding = None,
    base: Base = None,
    quantization: QuantizationOption = None,
    html: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Write a page that plots score against step.")
    ] = None,
    csv: Annotated[Path | None, typer.Option(metavar="FILE", help="Write each model's answer to each row.")] = None,
    as_json: JsonOption = False,
) -> None:
    """Score adapters on one task, and name the best.

    Checkpoints, other adapters and the base all answer the same rows. This needs no project.
    """
    from pytest_qlora.data.reader import locate_rows
    from pytest_qlora.report.rows import records_csv

    inputs = {locate_rows(file, Path())[0].resolve() for file in (task, train) if file}
    if clash := next((output for output in (html, csv) if output and output.resolve() in inputs), None):
        raise BadInput(f"{clash} is the file that the rows are read from, so it is not overwritten")
    found = api.compare(
        adapters,
        task=task,
        against=against,
        few_shot=few_shot,
        instructions=instructions,
        train=train,
        scorer=scorer,
        base=base,
        quantization=quantization and quantization.value,
        columns=columns_of(column),
        system=system,
        encoding=encoding,
    )
    if html:
        save(html, found.page())
    if csv:
        save(csv, records_csv(found.rows))
    show(found.lines(), found.as_json(), as_json=as_json)
