"""`qlora init` and `qlora schema`."""

import shlex
from collections.abc import Mapping
from enum import StrEnum
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from pytest_qlora.cli._rows import Column, Encoding, System, row_source
from pytest_qlora.core.errors import BadInput
from pytest_qlora.core.text import count, printable

if TYPE_CHECKING:
    from pytest_qlora.cli._init.draft import Draft


class Quantization(StrEnum):
    nf4 = "nf4"
    fp4 = "fp4"
    int8 = "int8"
    none = "none"


def register(app: typer.Typer) -> None:
    app.command()(init)
    app.command()(schema)


def init(
    folder: Annotated[Path, typer.Argument(metavar="[DIR]", help="Where to write it.")] = Path(),
    adapter: Annotated[Path | None, typer.Option(metavar="DIR", help="Judge this finished adapter.")] = None,
    config: Annotated[
        Path | None, typer.Option("--from", metavar="CONFIG", help="A YAML config of axolotl, LLaMA-Factory or TRL.")
    ] = None,
    task: Annotated[str | None, typer.Option(metavar="FILE", help="Held-out rows of the task, with answers.")] = None,
    scorer: Annotated[str | None, typer.Option(help="The task's scorer: a built-in, or path.py:function.")] = None,
    train: Annotated[str | None, typer.Option(metavar="FILE", help="The training rows.")] = None,
    column: Column = None,
    system: System = None,
    encoding: Encoding = None,
    starter: Annotated[
        list[str] | None, typer.Option(metavar="NAME", help="Protect only this starter cohort. Default: all.")
    ] = None,
    base: Annotated[str | None, typer.Option(help="A folder or ID[@REVISION], in place of the recorded base.")] = None,
    quantization: Annotated[Quantization | None, typer.Option(help="How the base is loaded.")] = None,
    workflow: Annotated[bool, typer.Option("--workflow", help="Add a GitHub workflow that runs the gate.")] = False,
) -> None:
    """Write a working project: the example, or a gate for your own fine-tune. Never overwrites."""
    from pytest_qlora.cli._init.draft import Draft
    from pytest_qlora.cli._init.files import RECIPE, example_files, workflow_files, write_new

    folder = folder.expanduser()
    of_rows = {"column": column, "system": system, "encoding": encoding}
    of_a_tune = {"task": task, "train": train, "starter": starter, "base": base, "quantization": quantization}
    _refuse_idle(of_a_tune, unless=adapter or config, needs="--adapter or --from")
    _refuse_idle(of_rows, unless=task or train, needs="--task or --train")
    _refuse_idle({"scorer": scorer}, unless=task, needs="--task")
    if adapter or config:
        from pytest_qlora.cli._init.project import Options, draft_project

        source = row_source(column, system, encoding)
        options = Options(
            adapter, config, base, quantization and quantization.value, task, scorer, train, starter or [], source
        )
        draft = draft_project(folder, options)
    else:
        draft = Draft(folder, files={} if workflow and (folder / RECIPE).is_file() else example_files())
    if workflow:
        draft.files |= workflow_files()
        draft.notes.append(
            "The workflow expects the project at the repository's root. "
            "It installs requirements.txt, so that must name a pytest-qlora that the runner can reach."
        )
    written, kept = write_new(folder, draft.files)
    if kept:
        draft.notes.append(f"Kept your own {' and '.join(kept)}.")
    if ".gitignore" in kept:
        draft.notes.append("Have git ignore .qlora_cache/ and qlora-out/.")
    print(printable("\n".join(_account(draft, len(written)))))


def schema() -> None:
    """Print the JSON Schema of qlora.toml, for an editor."""
    from pytest_qlora.core.recipe.schema import schema_text

    print(schema_text(), end="")


def _refuse_idle(options: Mapping[str, object], *, unless: object, needs: str) -> None:
    if not unless and (idle := [f"--{name}" for name, value in options.items() if value]):
        raise BadInput(f"{' and '.join(idle)} can have no effect without {needs}")


def _account(draft: "Draft", written: int) -> list[str]:
    from pytest_qlora.cli._init.recipe_text import left_behind_lines

    here = draft.folder.resolve() == Path.cwd().resolve()
    lines = [f"Wrote {count(written, 'file')} to {'this folder' if here else draft.folder}."]
    lines += [f"  {note}" for note in draft.notes]
    if draft.left_behind:
        lines += ["", f"Not carried over, {count(len(draft.left_behind), 'key')}:", *left_behind_lines(draft)]
    if draft.to_do:
        lines += ["", "To do:", *(f"  {step}" for step in draft.to_do)]
    return [*lines, "", f"Next: {f'cd {shlex.quote(str(draft.folder))} && ' * (not here)}pytest contracts/"]
