"""`qlora plan` and `qlora explain-oom`: predict training memory, and explain an out-of-memory error."""

import json
import os
import sys
from collections import deque
from collections.abc import Iterable
from contextlib import nullcontext
from pathlib import Path
from typing import Annotated, Literal

import typer

from pytest_qlora.cli._output import JsonOption, save
from pytest_qlora.core.errors import BadInput
from pytest_qlora.core.paths import RECIPE_FILE
from pytest_qlora.core.text import printable
from pytest_qlora.core.units import MiB

_LOG_TAIL_BYTES = 64 * MiB

RecipeFile = Annotated[Path | None, typer.Option("--recipe", metavar="FILE", help="The recipe. Default: ./qlora.toml.")]
Gpu = Annotated[
    str | None, typer.Option("--gpu", metavar="NAME", help="Plan for this card, not the recipe's [target].")
]
Lengths = Annotated[
    str | None,
    typer.Option(
        "--lengths",
        metavar="N,N,...",
        help="Plan for rows of exactly these lengths in tokens, not for full batches of max_length.",
    ),
]
Assignments = Annotated[
    list[str] | None,
    typer.Option("--set", metavar="TABLE.KEY=VALUE", help="Change a key of the recipe. May be repeated."),
]


def register(app: typer.Typer) -> None:
    app.command()(plan)
    app.command()(explain_oom)


def plan(
    model: Annotated[str | None, typer.Argument(help="The base's Hub id or folder, to plan without a recipe.")] = None,
    recipe: RecipeFile = None,
    gpu: Gpu = None,
    lengths: Lengths = None,
    assignments: Assignments = None,
    trainer: Annotated[
        Literal["sft", "dpo", "classic"] | None,
        typer.Option(help="Plan for this built-in trainer, not the recipe's [trainer]."),
    ] = None,
    alternatives: Annotated[
        bool | None,
        typer.Option(
            help="List every change of settings that was tried, or try none. By default only the best is shown."
        ),
    ] = None,
    cards: Annotated[bool, typer.Option("--cards", help="List the known cards, with the verdict on each.")] = False,
    estimates: Annotated[
        bool,
        typer.Option("--estimates", help="Also estimate the memory of full fine-tuning with ZeRO, and of serving."),
    ] = False,
    gpus: Annotated[int | None, typer.Option(min=1, help="The number of GPUs for --estimates.  [default: 4]")] = None,
    html: Annotated[bool, typer.Option("--html", help="Also write an interactive HTML page.")] = False,
    output: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Where to write the HTML page.  [default: qlora-plan.html]")
    ] = None,
    as_json: JsonOption = False,
) -> None:
    """Predict the peak GPU memory of training.

    This needs only the base's config. The exit status is 1 if training would run out of memory.
    """
    from pytest_qlora.subjects.plan import report
    from pytest_qlora.subjects.plan.request import DEFAULTS_NOTE, open_planner

    if cards and not (model or recipe or as_json or RECIPE_FILE.is_file()):
        _print_lines(report.card_lines())
        return
    page = output or (Path("qlora-plan.html") if html else None)
    if lengths is not None and (page or alternatives):
        raise BadInput("--html and --alternatives vary the worst shape, so they cannot be used with --lengths")
    if page and (page.is_dir() or not os.access(next(p for p in page.absolute().parents if p.exists()), os.W_OK)):
        raise BadInput(f"cannot write the page to {page}")
    planner = open_planner(model, recipe, gpu, lengths, assignments or [], trainer)
    prediction, *for_real_rows = planner.predictions
    notes = [*planner.notes, *(note for found in planner.predictions for note in found.notes)]
    if model and not recipe:
        notes.append(DEFAULTS_NOTE)
    if planner.lab.recipe.target.usable_bytes is None:
        notes.append(f"No card was named with --gpu or [target], so the verdict is for the {planner.target.name}.")
    name = model or planner.lab.recipe.base.model
    data = for_real_rows[0] if for_real_rows else None
    result = report.Plan(name, planner.target, prediction, data, list(dict.fromkeys(notes)))
    if not as_json:
        _print_lines([*report.answer_lines(result), *report.split_lines(result)])
    next_step = alternatives is None and not as_json and lengths is None
    other_cards = lengths is None and (cards or bool(alternatives and as_json))
    advice = None
    if alternatives or next_step or other_cards:
        advice = planner.advice(every_change=bool(alternatives), other_cards=other_cards)
    estimates, gpus = estimates or gpus is not None, gpus or (planner.target.count if planner.target.count > 1 else 4)
    if not as_json:
        if advice and (alternatives or next_step):
            _print_lines((report.alternative_lines if alternatives else report.next_step_lines)(result, advice))
        if cards:
            _print_lines(report.card_lines(result, advice))
        if estimates:
            _print_lines(report.estimate_lines(result, gpus))
    if page:
        from pytest_qlora.subjects.plan.report import plan_page

        save(page, plan_page(result, planner.grid(), planner.run.trainer.lora["r"]))
        print(printable(f"wrote {page}"), file=sys.stderr)
    if as_json:
        print(json.dumps(report.plan_json(result, advice, gpus)))
    raise typer.Exit(int(result.verdict == "oom"))


def explain_oom(
    message: Annotated[
        list[str] | None, typer.Argument(help="The error message, or a log file. Default: standard input.")
    ] = None,
    recipe: RecipeFile = None,
    gpu: Gpu = None,
    lengths: Lengths = None,
    assignments: Assignments = None,
    as_json: JsonOption = False,
) -> None:
    """Explain a CUDA out-of-memory error.

    With a recipe, this also names the tensor that was being allocated.
    """
    from pytest_qlora.subjects.plan.oom import cause_lines, matching, read_message, tensor_lines
    from pytest_qlora.subjects.plan.request import open_planner

    oom = read_message(_message_text(" ".join(message or [])))
    if not as_json:
        _print_lines(cause_lines(oom))
    tensors = None
    if recipe or RECIPE_FILE.is_file():
        planner = open_planner(None, recipe, gpu, lengths, assignments or [])
        tensors = list(dict.fromkeys(tensor for found in planner.predictions for tensor in found.tensors))
        tensors.sort(key=lambda tensor: -tensor.size_bytes)
    if as_json:
        named = [tensor.model_dump(mode="json") for tensor in matching(tensors or [], oom.requested_bytes)]
        print(json.dumps({"cause": oom.cause, **vars(oom), "tensors": None if tensors is None else named}))
    elif tensors is None:
        _print_lines(["With --recipe, this also names the tensor of that size."])
    else:
        _print_lines(tensor_lines(tensors, oom.requested_bytes))


def _message_text(given: str) -> str:
    """Return `given` itself, or the file that it names, or standard input. Only the end of a long log is kept."""
    if given not in ("", "-") and not os.path.isfile(given):
        return given
    if given in ("", "-") and sys.stdin.isatty():
        print("Paste the message, then press Ctrl-D.", file=sys.stderr)
    with nullcontext(sys.stdin.buffer) if given in ("", "-") else open(given, "rb") as log:
        if log.seekable():
            log.seek(max(0, log.seek(0, os.SEEK_END) - _LOG_TAIL_BYTES))
        return b"".join(deque(iter(lambda: log.read(MiB), b""), _LOG_TAIL_BYTES // MiB)).decode(errors="replace")


def _print_lines(lines: Iterable[str]) -> None:
    print(printable("\n".join(lines)), flush=True)
