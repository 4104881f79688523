"""How commands print: lines for a person, or with `--json` one object and nothing else."""

import json
from collections.abc import Iterable
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, NoReturn

import typer

from pytest_qlora.core.errors import BadInput
from pytest_qlora.core.text import printable

if TYPE_CHECKING:
    from pytest_qlora.core.verdict import Verdict

JsonOption = Annotated[bool, typer.Option("--json", help="Print one JSON object.")]


def show(lines: Iterable[str], data: dict[str, Any], *, as_json: bool) -> None:
    from pytest_qlora.core.frozen import plain

    typer.echo(json.dumps(plain(data), indent=2) if as_json else printable("\n".join(lines)))


def finish(verdict: "Verdict", *, as_json: bool, **more: Any) -> NoReturn:
    """Print the verdict, and exit with 1 unless it holds."""
    lines = [f"{verdict.status.upper()}: {verdict}", *(f"  not verified: {what}" for what in verdict.unverified)]
    parts = ("status", "summary", "violations", "warnings", "doubt", "unverified", "figures")
    show(lines, more | {part: getattr(verdict, part) for part in parts}, as_json=as_json)
    raise typer.Exit(0 if verdict else 1)


def save(output: Path, text: str) -> None:
    """Write a page or a table where the user asked for it."""
    from pytest_qlora.core.files import write_atomically
    from pytest_qlora.gate.receipt import is_receipt

    if is_receipt(output):
        raise BadInput(f"{output} is a receipt, so it is not overwritten")
    # A device or a link, such as /dev/stdout, must not be replaced.
    if output.is_symlink() or (output.exists() and not output.is_file()):
        output.write_text(text, "utf-8")
    else:
        write_atomically(output, text)
