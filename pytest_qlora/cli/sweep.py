"""`qlora sweep`: measure several values of one setting."""

import json
import re
import tomllib
from pathlib import Path
from typing import Annotated, Any

import typer

from pytest_qlora.cli._output import JsonOption
from pytest_qlora.core.errors import BadInput
from pytest_qlora.core.paths import RECIPE_FILE
from pytest_qlora.core.text import printable, table_lines
from pytest_qlora.core.units import format_size


def register(app: typer.Typer) -> None:
    app.command()(sweep)


def sweep(
    setting: Annotated[
        str,
        typer.Argument(
            metavar="TABLE.KEY=A,B,C",
            help="A recipe key and the values to try. Put a value that is a list in brackets, as in [q_proj,v_proj].",
        ),
    ],
    recipe: Annotated[Path, typer.Option(help="The recipe.")] = RECIPE_FILE,
    as_json: JsonOption = False,
) -> None:
    """Measure several values of one setting.

    Each value gets a brief training run. Their memory, speed and cohort scores are printed side by side.
    """
    from pytest_qlora.subjects.rank.measure import sweep as measure

    if not (parts := re.fullmatch(r"(\w+)\.(\w+)=(.+)", setting)):
        raise BadInput(f'"{setting}" is not of the form TABLE.KEY=A,B,C')
    table, key = parts[1], parts[2]
    if table not in ("base", "quantization", "lora", "training"):
        raise BadInput(f'a sweep varies a key of base, quantization, lora or training, not of "{table}"')
    points = list(measure(recipe.absolute(), table, key, parse_values(parts[3])))
    if as_json:
        print(json.dumps({"setting": f"{table}.{key}", "points": [json.loads(p.model_dump_json()) for p in points]}))
        return
    cohorts = list(dict.fromkeys(name for point in points for name in point.scores))
    rows = [[key, "peak", "tokens/s", *(name + "*" * (name not in points[0].validation_cohorts) for name in cohorts)]]
    for point in points:
        speed = f"{point.tokens_per_second:,.0f}" if point.tokens_per_second else "-"
        scores = [f"{point.scores[name]:.3f}" if name in point.scores else "-" for name in cohorts]
        rows.append(
            [str(point.value), format_size(point.peak_bytes) + " (does not fit)" * (not point.fits), speed, *scores]
        )
    print(printable("\n".join(table_lines(rows, align=">" * len(rows[0])))))
    print("* scored on the gate's own rows, so do not choose a value by it. All scores are after a brief training run.")


def parse_values(text: str) -> list[Any]:
    """Parse comma-separated TOML values. Strings need no quotes."""
    return [_parse_value(item.strip()) for item in re.findall(r"""(?:\[[^\]]*\]|"[^"]*"|'[^']*'|[^,])+""", text)]


def _parse_value(text: str) -> Any:
    try:
        return tomllib.loads(f"value = {text}")["value"]
    except tomllib.TOMLDecodeError:
        return parse_values(text[1:-1]) if text.startswith("[") and text.endswith("]") else text
