"""The `qlora` command.

Each public module here is a group of commands and has `register(app)`. To keep `--help` quick, it imports
anything heavy inside its commands.
"""

import importlib
import json
import pkgutil
import sys

import typer

from pytest_qlora.core.errors import QloraError
from pytest_qlora.core.text import printable


def build_app() -> typer.Typer:
    app = typer.Typer(add_completion=False, no_args_is_help=True, pretty_exceptions_enable=False, rich_markup_mode=None)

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
        build_app()(prog_name="qlora", obj=alone)
    except QloraError as error:
        print(printable(str(error)), file=sys.stderr)
        if "--json" in sys.argv[1:]:
            print(json.dumps({"error": str(error)}))
        raise SystemExit(2) from None
