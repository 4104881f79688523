"""How `check` and `merge` end."""

import json
from typing import Any, NoReturn

import typer
from pydantic_core import to_json

from pytest_qlora.core.verdict import Verdict


def finish(verdict: Verdict, *, as_json: bool, **more: Any) -> NoReturn:
    if as_json:
        found = {
            "status": verdict.status,
            "summary": verdict.summary,
            "violations": verdict.violations,
            "warnings": verdict.warnings,
            "doubt": verdict.doubt,
            "unverified": verdict.unverified,
            "figures": verdict.figures,
        }
        typer.echo(json.dumps(json.loads(to_json(found | more, inf_nan_mode="strings")), indent=2))
    else:
        typer.echo(f"{verdict.status.upper()}: {verdict}")
        for what in verdict.unverified:
            typer.echo(f"  not verified: {what}")
    raise typer.Exit(0 if verdict else 1)
