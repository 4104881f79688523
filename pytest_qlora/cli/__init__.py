"""The `qlora` command.

Each public module here is a group of commands and has `register(app)`. To keep `--help` quick, it imports
anything heavy inside its commands.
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
        """Typer would end a broken pipe, or a file that ends early, with status 1, which here means violated."""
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
        """Prove a QLoRA fine-tune before it ships. Exit status: 0 held, 1 violated, 2 bad usage or input."""

    for module in pkgutil.iter_modules(__path__):
        if not module.name.startswith("_"):
            importlib.import_module(f"{__name__}.{module.name}").register(app)
    return app


def main(*, alone: bool = False) -> None:
    """`alone` says that the process does nothing else, so that a command may keep libraries out of it."""
    try:
        with boundary():
            build_app()(prog_name="qlora", obj=alone)
    except QloraError as error:
        _say(sys.stderr, printable(str(error)) + "\n")
        _say(sys.stdout, json.dumps({"error": str(error)}) + "\n" if "--json" in sys.argv[1:] else "")
        raise SystemExit(2) from None


def _say(stream: TextIO, text: str) -> None:
    try:
        print(text, end="", file=stream, flush=True)
    except OSError:  # Python would try once more as it exits, and then exit with 120.
        os.dup2(os.open(os.devnull, os.O_WRONLY), stream.fileno())
