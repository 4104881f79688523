"""`qlora check`: audit an adapter's files without a project."""

from typing import Annotated

import typer

from pytest_qlora.cli._output import JsonOption, finish
from pytest_qlora.core.errors import BadInput


def register(app: typer.Typer) -> None:
    app.command()(check)


def check(
    adapter: Annotated[str, typer.Argument(help="A PEFT adapter's folder or Hub id.")],
    base: Annotated[str | None, typer.Option(help="The base's folder or Hub id; its config.json is enough.")] = None,
    revision: Annotated[str | None, typer.Option(help="The adapter's revision on the Hub.")] = None,
    subfolder: Annotated[str | None, typer.Option(help="The adapter's folder within its repository.")] = None,
    trust_remote_code: Annotated[bool, typer.Option("--trust-remote-code", help="Run the base's own code.")] = False,
    as_json: JsonOption = False,
) -> None:
    """Audit an adapter's files.

    This needs no recipe, no GPU and none of the base's weights.
    """
    from pytest_qlora.subjects.adapter_files.checks import files_are_sound
    from pytest_qlora.subjects.adapter_files.measure import audit_alone

    files = audit_alone(adapter, revision=revision, subfolder=subfolder, base=base, trust_remote_code=trust_remote_code)
    verdict = files_are_sound(files)
    if verdict.status == "inconclusive" and verdict.doubt:  # The base is gated or cannot be reached.
        raise BadInput(verdict.doubt.message)
    finish(verdict, as_json=as_json)
