"""`qlora export`."""

import math
import re
from pathlib import Path
from typing import Annotated

import typer

from pytest_qlora.cli._output import JsonOption, deliver, finish, refuse_to_overwrite
from pytest_qlora.core.errors import BadInput
from pytest_qlora.core.paths import RECIPE_FILE
from pytest_qlora.core.text import excerpt
from pytest_qlora.subjects.quality.descriptions import HABITS


def register(app: typer.Typer) -> None:
    app.command()(export)


def export(
    gguf: Annotated[str, typer.Option(metavar="TYPE", help="A type of llama.cpp, such as Q4_K_M, Q8_0 or F16.")],
    ollama: Annotated[
        str | None, typer.Option(metavar="NAME", help="Judge it through Ollama, and keep it there if it holds.")
    ] = None,
    llama_cpp: Annotated[
        Path | None, typer.Option(envvar="LLAMA_CPP_DIR", metavar="DIR", help="A source tree of llama.cpp.")
    ] = None,
    output: Annotated[Path | None, typer.Option(metavar="DIR", help="A new folder, written only if it holds.")] = None,
    template: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Serve with this template: Go with --ollama, else Jinja.")
    ] = None,
    recipe: Annotated[Path, typer.Option(help="The recipe, with the base and the cohorts.")] = RECIPE_FILE,
    adapter: Annotated[Path | None, typer.Option(help="Export this adapter, not the recipe's candidate.")] = None,
    scores_within: Annotated[float, typer.Option(min=0, help="The most that a cohort may lose.")] = 0.15,
    habit: Annotated[
        list[str] | None, typer.Option(metavar="NAME=LIMIT", help="The share of rows that may lose it; repeatable.")
    ] = None,
    as_json: JsonOption = False,
) -> None:
    """Merge the candidate, convert it with llama.cpp's tools, and judge the file through its server."""
    from pytest_qlora.cli._options import open_candidates_lab
    from pytest_qlora.subjects.export.export import ExportOptions
    from pytest_qlora.subjects.export.export import export as make_and_judge

    refuse_to_overwrite(output)
    if not math.isfinite(scores_within):
        raise BadInput(f"--scores-within must be a finite number, not {scores_within}")
    limits = {name: each.usual_limit for name, each in HABITS.items()} | dict(map(_habit_limit, habit or []))
    order = ExportOptions(gguf.upper(), ollama, llama_cpp, template, scores_within, limits)
    programs = order.programs()
    # The export is compared with the candidate as it runs here, wherever the gate scores it.
    lab = open_candidates_lab(recipe, adapter, "`qlora export`", ["cohorts"], scoring=None)
    verdict, file = make_and_judge(lab, order, programs)
    if output and verdict:
        file = deliver(file.parent, output) / file.name
    verdict.details.append(f"the file is {file}" + f"; {output} was not written" * bool(output and not verdict))
    if ollama:
        verdict.details.append(
            f"run it with: ollama run {ollama}" if verdict else f"Ollama's {ollama} was left as it was"
        )
    finish(verdict, as_json=as_json, path=str(file.absolute()), ollama=ollama if verdict else None)


def _habit_limit(text: str) -> tuple[str, float]:
    name, _, limit = text.partition("=")
    if name not in HABITS or not re.fullmatch(r"0?\.\d+|[01](\.0*)?", limit):
        raise BadInput(
            f"--habit: {excerpt(text)} is not NAME=LIMIT, with a limit of 0 to 1 and one of {', '.join(HABITS)}"
        )
    return name, float(limit)
