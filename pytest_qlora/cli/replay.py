"""`qlora replay`: write training rows that keep an adapter from forgetting."""

import random
from pathlib import Path
from typing import Annotated

import typer

from pytest_qlora.cli._options import Column, Encoding, row_source
from pytest_qlora.cli._output import JsonOption, show
from pytest_qlora.core.errors import BadInput
from pytest_qlora.core.paths import RECIPE_FILE
from pytest_qlora.core.text import count


def register(app: typer.Typer) -> None:
    app.command()(replay)


def replay(
    output: Annotated[Path, typer.Argument(help="The JSONL file to write. It must not exist.")] = Path("replay.jsonl"),
    recipe: Annotated[Path, typer.Option(help="The recipe, with the base and the cohorts.")] = RECIPE_FILE,
    prompts: Annotated[
        str | None, typer.Option(metavar="FILE", help="Use these prompts, not the built-in general ones.")
    ] = None,
    rows: Annotated[int | None, typer.Option(min=1, help="Answer at most this many prompts.")] = None,
    max_new_tokens: Annotated[
        int | None,
        typer.Option(min=1, help="Leave out replies with more tokens than this. Default: 256, not counting reasoning."),
    ] = None,
    mix: Annotated[
        bool, typer.Option("--mix", help="Write the training rows too, shuffled together with the answers.")
    ] = False,
    seed: Annotated[int, typer.Option(help="The seed for choosing prompts and for shuffling.")] = 0,
    column: Column = None,
    encoding: Encoding = None,
    as_json: JsonOption = False,
) -> None:
    """Write the base's own answers as training rows.

    The base answers general prompts. Mixing those rows into training keeps an adapter from forgetting how to answer
    them.
    """
    from pytest_qlora.data import writing
    from pytest_qlora.data.reader import read_rows
    from pytest_qlora.subjects.quality.measure import replay as replaying
    from pytest_qlora.subjects.validation import open_lab

    writing.refuse_existing([output])
    source = row_source(column, None, encoding)
    prompt_rows = read_rows(prompts, Path(), source) if prompts else replaying.general_prompts()
    lab = open_lab(recipe.absolute(), needs=lambda _: {"data": "--mix"} if mix else {})
    result = replaying.replay(lab, prompt_rows, most=rows, max_new_tokens=max_new_tokens, seed=seed)
    left_out = ", ".join(f"{number:,} {why}" for why, number in result.left_out.items())
    if not result.rows:
        raise BadInput(f"none of the {count(len(prompt_rows), 'prompt')} gave a row: {left_out}")
    written = [*(lab.training_rows if mix else []), *result.rows]
    if mix:
        random.Random(seed).shuffle(written)
    training_file = lab.readers[lab.recipe.data.train].path if mix and lab.recipe.data else None
    writing.write_lines({output: (writing.line_of(writing.as_record(row)) for row in written)}, like=training_file)

    report = {"path": str(output), "rows": len(written), "replay_rows": len(result.rows), "left_out": result.left_out}
    lines = [
        f"{output}: {count(len(result.rows), 'answer')} of the base" + f" among {count(len(written), 'row')}" * mix
    ]
    lines += [f"prompts left out: {left_out}"] * bool(left_out)
    lines.append(
        "set [data] train to this file" if mix else "add them to your training rows; --mix writes both into one file"
    )
    show(lines, report, as_json=as_json)
