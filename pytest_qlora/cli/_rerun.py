"""`qlora verify --rerun`: run a receipt's contracts again with an empty cache, and compare the results."""

import os
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from itertools import groupby
from pathlib import Path, PurePosixPath
from typing import Any

from pytest_qlora.core.errors import BadInput, MeasurementFailed
from pytest_qlora.core.text import some_of, table_lines
from pytest_qlora.core.units import format_size
from pytest_qlora.gate.reading import read_document
from pytest_qlora.gate.receipt import Receipt
from pytest_qlora.gate.reproduction import TOLERANCE, Reproduction, reproduce
from pytest_qlora.gate.verification import Verification


def rerun(verified: Verification, receipt: Receipt, select: str | None) -> Reproduction:
    """Run the contracts in a new pytest process, and compare its receipt with `receipt`. `select` is pytest's `-k`."""
    run, project, adapter = receipt.predicate, verified.places.project, verified.places.shipped
    if project is None:
        raise BadInput(f"a rerun needs the project's files; name the folder of {run.recipe_file} with --project")
    if receipt.shipped and adapter is None:
        raise BadInput("a rerun needs the adapter that was judged; name its folder with --package")
    if absent := [name for name in run.inputs if name in verified.files.absent and not name.startswith("<")]:
        raise BadInput(f"a rerun needs every file that the run read, and {project} lacks {some_of(absent)}")
    names = {PurePosixPath(item.id.partition("::")[0]).name for item in run.planned}
    # The paths are absolute, so that pytest cannot take a file name from an untrusted receipt for an option.
    files = [str(project.absolute() / name) for name in run.inputs if PurePosixPath(name).name in names]
    if not files:
        raise BadInput("the receipt has no contract to run again")

    print(
        f"Running the code of {project}: its contracts, conftest.py, scorers and trainer.", file=sys.stderr, flush=True
    )
    with tempfile.TemporaryDirectory(prefix="qlora-rerun-") as scratch:
        output = Path(scratch, "receipt.json")
        command = [sys.executable, "-P", "-m", "pytest", *files, "-q", "--tb=line", "-p", "no:cacheprovider"]
        command += [f"--qlora-recipe={project.absolute() / run.recipe_file}", f"--qlora-receipt={output}"]
        command += [f"--qlora-adapter={adapter.absolute()}"] if adapter and receipt.shipped else []
        command += [f"-k={select}"] if select else []
        inherited = {k: v for k, v in os.environ.items() if not k.startswith(("PYTEST_XDIST", "GITHUB_STEP_SUMMARY"))}
        environment = inherited | {"QLORA_CACHE_DIR": str(Path(scratch, "cache")), "QLORA_RERUN": "1"}
        # pytest prints to standard error, so that standard output has only this command's own result.
        status = subprocess.run(command, cwd=project, env=environment, stdout=2, check=False).returncode
        if not output.is_file():
            raise MeasurementFailed(f"the rerun left no receipt: pytest exited with status {status}, as shown above")
        return reproduce(receipt, read_document(output).receipt())


def rerun_lines(found: Reproduction) -> Iterator[str]:
    """Yield the author's figures beside the rerun's, then how the environments differ and what was not measured."""
    for item, figures in groupby(found.figures, key=lambda figure: figure.item):
        yield item
        rows = (
            (f.name, _format_figure(f.name, f.author), _format_figure(f.name, f.rerun))
            for f in figures
            if f.author != f.rerun or not f.name.startswith(("classes.", "class_intervals."))
        )
        yield from (f"  {line}" for line in table_lines(rows, ("", "author", "rerun"), align="<>>"))
    yield ""
    if found.environment:
        yield f"the environment differs, so a cohort's score may move by {TOLERANCE:.0%} of its range:"
        yield from (f"  {name}: {before} for the author, {after} here" for name, before, after in found.environment)
    else:
        yield "the environment is identical, so every answer has to be equal"
    yield from (f"not measured here: {item}: {why}" for item, why in found.not_measured.items())
    yield from (f"warning: {warning}" for warning in found.warnings)


def _format_figure(name: str, value: Any) -> str:
    if isinstance(value, list):
        return ", ".join(_format_figure(name, item) for item in value)[:60]
    if isinstance(value, int) and name.endswith("_bytes"):
        return format_size(value)
    return "-" if value is None else f"{value:.4g}" if isinstance(value, float) else str(value)[:60]
