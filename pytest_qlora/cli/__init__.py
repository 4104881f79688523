"""The `qlora` command.

Each public module here defines one or more commands, and adds them in `register(app)`. `--help` imports all of these
modules, so they import slow libraries only inside their commands.
"""

import importlib
import json
import os
import pkgutil
import sys
from typing import Any, TextIO

import typer
from typer.core import TyperGroup

from pytest_qlora.core.errors import QloraError, boundary, explain
from pytest_qlora.core.text import printable


class _Commands(TyperGroup):
    def invoke(self, ctx: Any) -> Any:
        """Run the command, and raise QloraError for an I/O error such as a broken pipe or a file that ends early.

        Typer would exit with status 1 for those, but `qlora` uses that status for a verdict that did not hold.
        """
        try:
            try:
                return super().invoke(ctx)
            finally:
                sys.stdout.flush()
        except (OSError, EOFError) as error:
            raise QloraError(explain(error)) from error


def build_app() -> typer.Typer:
    app = typer.Typer(
        cls=_Commands, add_completion=False, no_args_is_help=True, pretty_exceptions_enable=False, rich_markup_mode=None
    )

    @app.callback()
    def qlora() -> None:
        """Prove a QLoRA fine-tune before it ships.

        The exit status is 0 if the command succeeded and any check passed, 1 if a check was violated or inconclusive,
        and 2 if the usage or the input was bad.
        """

    for module in pkgutil.iter_modules(__path__):
        if not module.name.startswith("_"):
            importlib.import_module(f"{__name__}.{module.name}").register(app)
    return app


def main(*, owns_process: bool = False) -> None:
    """Run the command in `sys.argv`. Print any error, and exit with 2 for it.

    `owns_process` means that nothing else runs in this process, so a command may block the import of a slow library.
    """
    try:
        with boundary():
            build_app()(prog_name="qlora", obj=owns_process)
    except QloraError as error:
        _write_or_discard(sys.stderr, printable(str(error)) + "\n")
        _write_or_discard(sys.stdout, json.dumps({"error": str(error)}) + "\n" if "--json" in sys.argv[1:] else "")
        raise SystemExit(2) from None


def _write_or_discard(stream: TextIO, text: str) -> None:
    try:
        print(text, end="", file=stream, flush=True)
    except OSError:  # Python would flush the broken stream again on exit, and change the exit status to 120.
        os.dup2(os.open(os.devnull, os.O_WRONLY), stream.fileno())
