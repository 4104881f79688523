"""`qlora export`: convert the candidate to GGUF, and judge the file."""

import math
import re
from pathlib import Path
from typing import Annotated

import typer

from pytest_qlora.cli._output import JsonOption, copy_model, finish, refuse_to_overwrite
from pytest_qlora.core.errors import BadInput
from pytest_qlora.core.paths import RECIPE_FILE
from pytest_qlora.core.text import excerpt
from pytest_qlora.subjects.quality.descriptions import HABITS


def register(app: typer.Typer) -> None:
    app.command()(export)


def export(
    gguf: Annotated[
        str, typer.Option(metavar="TYPE", help="A quantization type of llama.cpp, such as Q4_K_M, Q8_0 or F16.")
    ],
    ollama: Annotated[
        str | None,
        typer.Option(metavar="NAME", help="Judge the file through Ollama, and keep it there as NAME if it passes."),
    ] = None,
    llama_cpp: Annotated[
        Path | None, typer.Option(envvar="LLAMA_CPP_DIR", metavar="DIR", help="A source tree of llama.cpp.")
    ] = None,
    output: Annotated[
        Path | None, typer.Option(metavar="DIR", help="A new folder for the export, written only if it passes.")
    ] = None,
    template: Annotated[
        Path | None,
        typer.Option(
            metavar="FILE", help="Serve with this chat template, written in Go for --ollama and otherwise in Jinja."
        ),
    ] = None,
    recipe: Annotated[Path, typer.Option(help="The recipe, with the base and the cohorts.")] = RECIPE_FILE,
    adapter: Annotated[Path | None, typer.Option(help="Export this adapter, not the recipe's candidate.")] = None,
    scores_within: Annotated[
        float, typer.Option(min=0, help="The most that a cohort's score may fall below the candidate's.")
    ] = 0.15,
    habit: Annotated[
        list[str] | None,
        typer.Option(metavar="NAME=LIMIT", help="The share of rows that may lose this habit. May be repeated."),
    ] = None,
    as_json: JsonOption = False,
) -> None:
    """Convert the candidate to a GGUF file, and judge the file.

    The candidate is merged into its base and converted with llama.cpp's tools. The file is then judged through
    llama-server or Ollama.
    """
    from pytest_qlora.cli._options import open_lab_for_candidate
    from pytest_qlora.subjects.export.export import ExportOptions
    from pytest_qlora.subjects.export.export import export as make_and_judge

    refuse_to_overwrite(output)
    if not math.isfinite(scores_within):
        raise BadInput(f"--scores-within must be a finite number, not {scores_within}")
    limits = {name: each.usual_limit for name, each in HABITS.items()} | dict(map(_parse_habit_limit, habit or []))
    options = ExportOptions(gguf.upper(), ollama, llama_cpp, template, scores_within, limits)
    programs = options.programs()
    # The export is compared with the candidate as it runs on this machine, even if the gate scores it on a server.
    lab = open_lab_for_candidate(recipe, adapter, "`qlora export`", ["cohorts"], scoring=None)
    verdict, file = make_and_judge(lab, options, programs)
    if output and verdict:
        file = copy_model(file.parent, output) / file.name
    verdict.details.append(f"the file is {file}" + f"; {output} was not written" * bool(output and not verdict))
    if ollama:
        verdict.details.append(
            f"run it with: ollama run {ollama}"
            if verdict
            else f"the model {ollama} in Ollama was not created or changed"
        )
    finish(verdict, as_json=as_json, path=str(file.absolute()), ollama=ollama if verdict else None)


def _parse_habit_limit(text: str) -> tuple[str, float]:
    name, _, limit = text.partition("=")
    if name not in HABITS or not re.fullmatch(r"0?\.\d+|[01](\.0*)?", limit):
        raise BadInput(
            f"--habit: {excerpt(text)} is not NAME=LIMIT, with a limit of 0 to 1 and one of {', '.join(HABITS)}"
        )
    return name, float(limit)
