"""Print a command's result and write its files. With `--json`, standard output is one object and nothing else."""

import json
import os
import shutil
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
    """Print `lines` for a person, or `data` as JSON."""
    from pytest_qlora.core.frozen import plain

    typer.echo(json.dumps(plain(data), indent=2) if as_json else printable("\n".join(lines)))


def finish(verdict: "Verdict", *, as_json: bool, **more: Any) -> NoReturn:
    """Print the verdict, and exit with 0 if it held or with 1 if not. `more` adds keys to the JSON object."""
    lines = [f"{verdict.status.upper()}: {verdict}", *(f"  not verified: {what}" for what in verdict.unverified)]
    parts = ("status", "summary", "violations", "warnings", "doubt", "unverified", "figures")
    show(lines, more | {part: getattr(verdict, part) for part in parts}, as_json=as_json)
    raise typer.Exit(0 if verdict else 1)


def save(output: Path, text: str) -> None:
    """Write `text` to the file that the user named. Raise BadInput if that file is a receipt."""
    from pytest_qlora.core.files import write_atomically
    from pytest_qlora.gate.receipt import is_receipt

    if is_receipt(output):
        raise BadInput(f"{output} is a receipt, so it is not overwritten")
    # A device or a link, such as /dev/stdout, must not be replaced.
    if output.is_symlink() or (output.exists() and not output.is_file()):
        output.write_text(text, "utf-8")
    else:
        write_atomically(output, text)


def refuse_to_overwrite(output: Path | None) -> None:
    """Raise BadInput if `output` exists, unless it is an empty folder."""
    if output and output.exists() and (not output.is_dir() or any(output.iterdir())):
        raise BadInput(f"{output} already exists, and is never overwritten")


def copy_model(source: Path, output: Path) -> Path:
    """Copy a model's folder to where the user asked for it."""
    from pytest_qlora.core.files import building
    from pytest_qlora.core.integrity import signatures
    from pytest_qlora.data.base_files import TOKENIZER_FILES

    try:
        with building(output.resolve(), exist_ok=False) as part:
            for name in signatures(source, ["*", *TOKENIZER_FILES]):
                (part / name).parent.mkdir(exist_ok=True)
                (_link_or_copy if name.endswith((".safetensors", ".gguf")) else shutil.copy)(source / name, part / name)
    except OSError as error:
        raise BadInput(f"cannot write {output}: {error.strerror}; the model is in {source}") from None
    return output


def _link_or_copy(source: Path, target: Path) -> None:
    """Make a hard link, which avoids a second copy of the weights. Copy if that fails, as across file systems."""
    try:
        os.link(source.resolve(), target)
    except OSError:
        shutil.copy(source, target)
