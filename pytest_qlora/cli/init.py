"""`qlora init`, `qlora add` and `qlora schema`: set up a project."""

import shlex
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from pytest_qlora.cli._options import (
    Against,
    AtLeast,
    Base,
    Column,
    Encoding,
    FewShot,
    QuantizationOption,
    Scorer,
    System,
    Train,
    row_source,
)
from pytest_qlora.core.errors import BadInput
from pytest_qlora.core.paths import RECIPE_FILE
from pytest_qlora.core.text import count, printable

if TYPE_CHECKING:
    from pytest_qlora.drafting.draft import Draft


def register(app: typer.Typer) -> None:
    app.command()(init)
    app.command()(add)
    app.command()(schema)


def init(
    folder: Annotated[Path, typer.Argument(metavar="[DIR]", help="The folder to write the project to.")] = Path(),
    adapter: Annotated[Path | None, typer.Option(metavar="DIR", help="Judge this finished adapter.")] = None,
    config: Annotated[
        Path | None,
        typer.Option(
            "--from", metavar="CONFIG", help="Make the recipe from this YAML config of axolotl, LLaMA-Factory or TRL."
        ),
    ] = None,
    task: Annotated[str | None, typer.Option(metavar="FILE", help="Held-out rows of the task, with answers.")] = None,
    scorer: Scorer = None,
    train: Train = None,
    column: Column = None,
    system: System = None,
    encoding: Encoding = None,
    starter: Annotated[
        list[str] | None,
        typer.Option(metavar="NAME", help="Protect only this starter cohort. May be repeated. Default: all of them."),
    ] = None,
    base: Base = None,
    quantization: QuantizationOption = None,
    at_least: AtLeast = None,
    against: Against = None,
    few_shot: FewShot = None,
    single_purpose: Annotated[
        bool,
        typer.Option(
            "--single-purpose",
            help="The adapter will serve only its task. A loss of general behaviour is shown, but does not block it.",
        ),
    ] = False,
    workflow: Annotated[bool, typer.Option("--workflow", help="Add a GitHub workflow that runs the gate.")] = False,
) -> None:
    """Write a project: a recipe and its contracts.

    With --adapter or --from, the project is a gate for your own fine-tune. Otherwise it is a working example. No file
    is ever overwritten.
    """
    from pytest_qlora.drafting.contracts import Limits
    from pytest_qlora.drafting.draft import Draft
    from pytest_qlora.drafting.files import RECIPE, outside_path_warnings, workflow_files, write_project
    from pytest_qlora.drafting.options import DraftOptions
    from pytest_qlora.drafting.project import draft_project, example_project

    folder = folder.expanduser()
    row_options = {"column": column, "system": system, "encoding": encoding}
    fine_tune_options = {"task": task, "train": train, "starter": starter, "base": base, "quantization": quantization}
    _refuse_unused(fine_tune_options, unless=adapter or config, needs="--adapter or --from")
    _refuse_unused(row_options, unless=task or train, needs="--task or --train")
    _refuse_unused({"scorer": scorer}, unless=task, needs="--task")
    limits = Limits(at_least=at_least, against=against or (), few_shot=few_shot)
    if adapter or config:
        _refuse_unused(limits.options(), unless=task, needs="--task")
        given = DraftOptions(
            task, scorer, train, row_source(column, system, encoding), base, quantization and quantization.value
        )
        draft = draft_project(folder, adapter, config, given, starter or [], limits, single_purpose=single_purpose)
    elif workflow and (folder / RECIPE).is_file():
        _refuse_unused(
            limits.options() | {"single-purpose": single_purpose}, unless=False, needs="a new project; see `qlora add`"
        )
        draft = Draft(folder)
    else:
        draft = example_project(folder, limits, single_purpose=single_purpose)
    if workflow:
        draft.files |= workflow_files()
        draft.notes.append(
            "The workflow expects the project at the repository's root. "
            "It installs requirements.txt, so the runner must be able to fetch the pytest-qlora named there."
        )
        draft.assumed += outside_path_warnings(folder, draft.files)
    written, kept = write_project(folder, draft.files)
    if kept:
        draft.notes.append(f"Kept your own {' and '.join(kept)}.")
    if ".gitignore" in kept:
        draft.notes.append("Add .qlora_cache/ and qlora-out/ to your .gitignore.")
    print(printable("\n".join(_summary_lines(draft, len(written)))))


def add(
    contract: Annotated[
        str,
        typer.Argument(
            help="The contract's name, such as task-floor, baselines, judge, human-review or memory-ledger."
        ),
    ],
    at_least: AtLeast = None,
    each_class_at_least: Annotated[
        float | None, typer.Option(metavar="X", help="The lowest recall that any class may have.")
    ] = None,
    each_field_at_least: Annotated[
        float | None, typer.Option(metavar="X", help="The lowest score that any field of the JSON answers may have.")
    ] = None,
    against: Against = None,
    few_shot: FewShot = None,
    recipe: Annotated[Path, typer.Option(help="The project's recipe.")] = RECIPE_FILE,
) -> None:
    """Add a contract that `qlora init` left out.

    This writes the contract's file, and makes the recipe require it.
    """
    from pytest_qlora.drafting.adding import add_contract
    from pytest_qlora.drafting.contracts import Limits

    limits = Limits(at_least, each_class_at_least, each_field_at_least, against or (), few_shot)
    print(printable("\n".join(add_contract(recipe, contract, limits))))


def schema() -> None:
    """Print the JSON Schema of qlora.toml, for an editor."""
    from pytest_qlora.core.recipe.reading import schema_text

    print(schema_text(), end="")


def _refuse_unused(options: Mapping[str, object], *, unless: object, needs: str) -> None:
    """Raise BadInput if any of `options` was given while `unless` is false. `needs` names what they depend on."""
    if not unless and (unused := [f"--{name}" for name, value in options.items() if value]):
        raise BadInput(f"{' and '.join(unused)} can have no effect without {needs}")


def _summary_lines(draft: "Draft", written: int) -> list[str]:
    from pytest_qlora.drafting.files import left_behind_lines

    here = draft.folder.resolve() == Path.cwd().resolve()
    lines = [f"Wrote {count(written, 'file')} to {'this folder' if here else draft.folder}."]
    lines += [f"  {note}" for note in (*draft.notes, *draft.assumed)]
    if draft.left_behind:
        lines += ["", f"Not carried over, {count(len(draft.left_behind), 'key')}:", *left_behind_lines(draft)]
    if draft.to_do:
        lines += ["", "To do:", *(f"  {step}" for step in draft.to_do)]
    return [*lines, "", f"Next: {f'cd {shlex.quote(str(draft.folder))} && ' * (not here)}pytest contracts/"]
