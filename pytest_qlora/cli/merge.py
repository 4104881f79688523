"""`qlora merge`: merge the candidate into its base, and judge the result."""

from pathlib import Path
from typing import Annotated, Any

import typer

from pytest_qlora.cli._output import JsonOption, copy_model, finish, refuse_to_overwrite
from pytest_qlora.core.errors import BadInput
from pytest_qlora.core.paths import RECIPE_FILE


def register(app: typer.Typer) -> None:
    app.command()(merge)


def merge(
    output: Annotated[
        Path | None, typer.Argument(help="A new folder for the model, written only if it passes.")
    ] = None,
    recipe: Annotated[Path, typer.Option(help="The recipe, with the base and the cohorts.")] = RECIPE_FILE,
    adapter: Annotated[Path | None, typer.Option(help="Merge this adapter, not the recipe's candidate.")] = None,
    into: Annotated[
        str | None,
        typer.Option(help="Which weights of the base to merge into: dequantized (the default), original or quantized."),
    ] = None,
    dtype: Annotated[str | None, typer.Option(help="The merged model's dtype: bfloat16, float16 or float32.")] = None,
    judge: Annotated[Path | None, typer.Option(help="Judge this folder, which is already merged.")] = None,
    drift_at_most: Annotated[
        float,
        typer.Option(
            min=0, help="The most that merging may change the logits, as a share of the adapter's effect on them."
        ),
    ] = 0.25,
    scores_within: Annotated[
        float, typer.Option(min=0, help="The most that a cohort's score may fall below the candidate's.")
    ] = 0.15,
    as_json: JsonOption = False,
) -> None:
    """Merge the candidate into its base, and judge the result.

    The merged model is reloaded from disk and scored on the cohorts.
    """
    from pytest_qlora.cli._options import open_lab_for_candidate
    from pytest_qlora.core.integrity import changed_meanwhile
    from pytest_qlora.core.recipe import read_tables
    from pytest_qlora.core.text import printable
    from pytest_qlora.subjects.merge.checks import merges_faithfully
    from pytest_qlora.subjects.merge.measure import merged_model

    refuse_to_overwrite(output)
    if judge and (into or dtype):
        raise BadInput("--into and --dtype can have no effect on the finished folder that --judge names")
    tables = read_tables(recipe)
    overrides: dict[str, Any] = {}
    flags = {"into": into, "dtype": dtype, "path": judge and str(judge.absolute())}
    if (given := {key: value for key, value in flags.items() if value}) and isinstance(tables.get("merge", {}), dict):
        replaced = {"into", "dtype"} if judge else {"path"}
        overrides["merge"] = {key: v for key, v in tables.get("merge", {}).items() if key not in replaced} | given
    lab = open_lab_for_candidate(recipe, adapter, "`qlora merge`", ["cohorts"], **overrides)

    merged = merged_model(lab)
    verdict = merges_faithfully(merged, drift_at_most=drift_at_most, scores_within=scores_within)
    if changed := lab.changed_files():
        raise changed_meanwhile(changed[0])
    path = copy_model(merged.path, output) if output and verdict else merged.path
    verdict.details.append(
        printable(f"the model is in {path}" + f"; {output} was not written" * (path != (output or path)))
    )
    finish(verdict, as_json=as_json, path=str(path.absolute()))
