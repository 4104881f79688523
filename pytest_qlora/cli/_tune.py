"""Options shared by the commands that judge a finished adapter."""

from enum import StrEnum
from typing import Annotated

import typer


class Quantization(StrEnum):
    nf4 = "nf4"
    fp4 = "fp4"
    int8 = "int8"
    none = "none"


Scorer = Annotated[str | None, typer.Option(help="The task's scorer: a built-in, or path.py:function.")]
Train = Annotated[str | None, typer.Option(metavar="FILE", help="The training rows.")]
Base = Annotated[str | None, typer.Option(help="A folder or ID[@REVISION], in place of the recorded base.")]
QuantizationOption = Annotated[Quantization | None, typer.Option(help="How the base is loaded.")]
Against = Annotated[
    list[str] | None, typer.Option(metavar="ADAPTER", help='An adapter to beat: its folder, or "promoted".')
]
FewShot = Annotated[
    int | None, typer.Option(min=0, metavar="N", help="A baseline to beat: the base with instructions and N examples.")
]
AtLeast = Annotated[float | None, typer.Option(metavar="X", help="A floor for the task's score, such as 0.85.")]
