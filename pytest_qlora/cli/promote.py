"""`qlora promote`, `qlora rollback` and `qlora history`: manage releases."""

from pathlib import Path
from typing import Annotated, Any, NoReturn

import typer

from pytest_qlora.cli._options import (
    LATEST_RECEIPT,
    KeyOption,
    PackageOption,
    ProjectOption,
    ReleasesOption,
    find_releases,
)
from pytest_qlora.cli._output import JsonOption, show
from pytest_qlora.core.errors import BadInput
from pytest_qlora.core.limits import read_text
from pytest_qlora.core.paths import LAST_RUN
from pytest_qlora.core.text import table_lines


def register(app: typer.Typer) -> None:
    for command in (promote, rollback, history):
        app.command()(command)


def promote(
    receipt: Annotated[
        Path | None,
        typer.Argument(help="A receipt, its signed envelope or its folder. Default: the last run's receipt."),
    ] = None,
    releases: ReleasesOption = None,
    key: KeyOption = None,
    project: ProjectOption = None,
    package: PackageOption = None,
    as_json: JsonOption = False,
) -> None:
    """Store a run's package as a new release, and make it current.

    The run's receipt must verify, and its decision must be PROMOTE.
    """
    from pytest_qlora.gate import promotion
    from pytest_qlora.gate.reading import read_document
    from pytest_qlora.gate.verification import verify
    from pytest_qlora.report.markdown import model_card

    if receipt is None and not LATEST_RECEIPT.exists() and LATEST_RECEIPT.parent.is_dir():
        raise BadInput(
            f"there is no {LATEST_RECEIPT}: the last run left no receipt. To ship an earlier run, name its receipt"
        )
    if receipt is None and LAST_RUN.exists():
        raise BadInput(
            f"the last run's receipt is {read_text(LAST_RUN)}, and {LATEST_RECEIPT} is older; name the one to promote"
        )
    verified = verify(read_document(receipt or LATEST_RECEIPT), key=key, project=project, package=package)
    root, read = verified.places.project, verified.receipt
    store = find_releases(releases, root / read.predicate.recipe_file if root and read else None)
    card = model_card(read) if read and not verified.violations else ""
    try:
        version = promotion.promote(verified, store, card)
    except promotion.Refused as refusal:
        _exit_refused(refusal.violations, as_json, decision=verified.decision)
    data = {"decision": "PROMOTE", "version": version, "path": str(store.folder / version), "violations": []}
    show([f"{version} is current: {store.link}"], data, as_json=as_json)


def rollback(
    version: Annotated[
        str | None, typer.Argument(help="The release, such as v2. Default: the one that the current release replaced.")
    ] = None,
    releases: ReleasesOption = None,
    as_json: JsonOption = False,
) -> None:
    """Make an earlier release current again.

    Its files must still be those that were judged.
    """
    from pytest_qlora.gate import promotion

    store = find_releases(releases)
    try:
        version = promotion.rollback(store, f"v{version}" if version and version.isdigit() else version)
    except promotion.Refused as refusal:
        _exit_refused(refusal.violations, as_json)
    data = {"version": version, "path": str(store.folder / version), "violations": []}
    show([f"{version} is current: {store.link}"], data, as_json=as_json)


def history(releases: ReleasesOption = None, as_json: JsonOption = False) -> None:
    """List the releases, and every promotion and rollback."""
    from pytest_qlora.data.adapter_files import WEIGHTS
    from pytest_qlora.gate.reading import read_document
    from pytest_qlora.report.views import cohort_rows

    store = find_releases(releases)
    current, moves = store.current(), store.moves()
    versions, rows = [], []
    for version in store.versions():
        entry: dict[str, Any] = {"version": version, "judged": None, "weights": None, "scores": {}}
        try:
            read = read_document(store.folder / version).receipt()
            scores = {row.name: row.adapter for row in cohort_rows(read.predicate)}
            entry |= {"judged": read.predicate.finished, "weights": read.shipped.get(WEIGHTS), "scores": scores}
            about = f"{entry['weights']!s:.12}  " + ", ".join(f"{name} {score:.3f}" for name, score in scores.items())
        except (BadInput, LookupError, TypeError):
            about = "its receipt cannot be read"
        versions.append(entry)
        rows.append((f"* {version}" if version == current else version, about))
    lines = table_lines(rows, align=">") + [""] * bool(moves)
    lines += table_lines((m.time, m.action, m.version + (f", from {m.previous}" if m.previous else "")) for m in moves)
    data = {"current": current, "versions": versions, "moves": moves}
    show(lines or [f"nothing has been promoted in {store.folder}"], data, as_json=as_json)


def _exit_refused(violations: list[Any], as_json: bool, **more: Any) -> NoReturn:
    lines = ["REFUSED, and nothing was changed:", *(f"  {violation}" for violation in violations)]
    show(lines, {**more, "version": None, "violations": violations}, as_json=as_json)
    raise typer.Exit(1)
