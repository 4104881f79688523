"""`qlora data`: audit a training file."""

import os
import sys
from pathlib import Path
from typing import Annotated, Any

import typer

from pytest_qlora.cli._options import Column, Encoding, File, System, row_source
from pytest_qlora.cli._output import JsonOption, finish
from pytest_qlora.core.errors import BadInput


def register(app: typer.Typer) -> None:
    app.command()(data)


def _share_option(defect: str) -> Any:
    return typer.Option(min=0, max=1, metavar="SHARE", help=f"The share of rows that may {defect}.")


def data(
    context: typer.Context,
    file: File,
    base: Annotated[str, typer.Option(metavar="MODEL", help="The base's Hub id or folder. No weights are read.")],
    max_length: Annotated[
        int | None, typer.Option(min=1, help="The length in tokens at which training cuts rows.")
    ] = None,
    against: Annotated[
        list[str] | None, typer.Option(metavar="FILE", help="Held-out rows to search for leakage. May be repeated.")
    ] = None,
    revision: Annotated[str | None, typer.Option(help="The base's revision on the Hub.")] = None,
    column: Column = None,
    system: System = None,
    encoding: Encoding = None,
    truncated: Annotated[float, _share_option("be cut or dropped")] = 0.05,
    duplicates: Annotated[float, _share_option("repeat another row exactly")] = 0,
    conflicts: Annotated[float, _share_option("contradict another row's label")] = 0,
    leaked: Annotated[float, _share_option("also be training rows, in each held-out file")] = 0,
    near_duplicates: Annotated[
        float | None, _share_option("nearly repeat another row. By default such rows only cause a warning")
    ] = None,
    personal_data: Annotated[
        float | None, _share_option("contain personal data. By default such rows only cause a warning")
    ] = None,
    private_files: Annotated[
        bool, typer.Option("--private-files", help="Fail if other users can read the files.")
    ] = False,
    as_json: JsonOption = False,
) -> None:
    """Audit a training file.

    The audit covers fields, duplicates, lengths, leakage and personal data.
    """
    from pytest_qlora.data.base_files import find_base
    from pytest_qlora.data.model_folder import positions_of
    from pytest_qlora.data.reader import Reader
    from pytest_qlora.data.templating import stop_the_clock
    from pytest_qlora.subjects.dataset.audit import audit, describe_file
    from pytest_qlora.subjects.dataset.checks import data_is_sound
    from pytest_qlora.subjects.dataset.tokens import reloaded_stop_tokens

    source = row_source(column, system, encoding)
    readers = [Reader(location, Path(), source) for location in [file, *(against or [])]]
    for reader in readers:  # Report a mistyped file name before the base is downloaded.
        next(iter(reader))
    folder = find_base(base, revision, Path(), weights=False)
    tokenizer = _load_tokenizer(base, folder, owns_process=bool(context.obj))
    stop_the_clock(tokenizer)
    evidence = audit(
        file,
        readers[0],
        tokenizer,
        stops=reloaded_stop_tokens(folder, None, tokenizer.eos_token_id),
        max_length=max_length,
        positions=positions_of(folder),
        validation={},
        cohorts={reader.location: reader for reader in readers[1:]},
    ).model_copy(update={"files": [describe_file(reader) for reader in readers]})
    verdict = data_is_sound(
        evidence,
        truncated=truncated,
        duplicates=duplicates,
        conflicts=conflicts,
        leaked=leaked,
        near_duplicates=near_duplicates,
        personal_data=personal_data,
        private_files=private_files,
    )
    files = [f"{f.name}: {', '.join(f.formats)}" + f", SHA-256 {f.sha256}" * bool(f.sha256) for f in evidence.files]
    verdict.details[:0] = [*([] if verdict.status == "held" else [verdict.summary]), *files]
    finish(verdict, as_json=as_json, **dict(evidence))


def _load_tokenizer(base: str, folder: Path, *, owns_process: bool) -> Any:
    from pytest_qlora.data.base_files import has_tokenizer

    if not has_tokenizer(folder):
        raise BadInput(f'the base "{base}" has no tokenizer files')
    if owns_process:
        # transformers imports torch if it can, which takes many times as long as the audit of a small file.
        # None in sys.modules makes that import fail.
        sys.modules.setdefault("torch", None)  # type: ignore[arg-type]
        os.environ.setdefault("TRANSFORMERS_VERBOSITY", "error")
    from transformers import AutoTokenizer

    try:
        return AutoTokenizer.from_pretrained(folder, trust_remote_code=False)
    except Exception as error:  # The tokenizers library raises plain Exception for a damaged file.
        raise BadInput(f'the tokenizer of "{base}" cannot be loaded: {error}') from None
