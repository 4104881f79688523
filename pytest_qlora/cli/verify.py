"""`qlora verify`, `qlora keygen` and `qlora sign`: check receipts and sign them."""

import os
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from pytest_qlora.cli._options import LATEST_RECEIPT, KeyOption, PackageOption, ProjectOption, ReceiptArgument
from pytest_qlora.cli._output import JsonOption, show
from pytest_qlora.core.errors import BadInput
from pytest_qlora.core.text import count, some_of

if TYPE_CHECKING:
    from pytest_qlora.gate.verification import Verification


def register(app: typer.Typer) -> None:
    for command in (verify, keygen, sign):
        app.command()(command)


def verify(
    receipt: ReceiptArgument = LATEST_RECEIPT,
    key: KeyOption = None,
    rerun: Annotated[bool, typer.Option("--rerun", help="Measure again. This runs the project's code.")] = False,
    select: Annotated[str | None, typer.Option("-k", help="Rerun only the tests that match, as in pytest.")] = None,
    project: ProjectOption = None,
    package: PackageOption = None,
    as_json: JsonOption = False,
) -> None:
    """Check that a receipt agrees with its evidence and files.

    This recomputes the verdicts and the decision, and hashes the files again. A correct receipt verifies even if its
    decision is HOLD or REJECT.
    """
    from pytest_qlora.gate import verification
    from pytest_qlora.gate.reading import read_document

    if select and not rerun:
        raise BadInput("-k can have no effect without --rerun")
    found = verification.verify(read_document(receipt), key=key, project=project, package=package)
    lines = list(_verification_lines(found))
    data: dict[str, Any] = {
        "signed_by": found.signed_by,
        "recomputed": found.audit.recomputed,
        "attested": found.audit.attested,
        "files": {"matching": found.files.matching, "absent": found.files.absent},
    }
    if rerun and (found.violations or found.receipt is None):
        lines.append("nothing was run again, since the receipt is refused")
    elif rerun and found.receipt:
        from pytest_qlora.cli import _rerun

        data["rerun"] = again = _rerun.rerun(found, found.receipt, select)
        found.violations += again.violations
        lines += ["", *_rerun.rerun_lines(again), ""]
    if found.violations:
        lines += ["REFUSED:", *(f"  {violation}" for violation in found.violations)]
    else:
        lines.append(f"VERIFIED: the decision is {found.decision}")
        lines += [f"  {reason}" for reason in (found.receipt.predicate.reasons if found.receipt else [])]
    show(lines, {"decision": found.decision, "violations": found.violations} | data, as_json=as_json)
    raise typer.Exit(1 if found.violations else 0)


def _verification_lines(found: "Verification") -> Iterator[str]:
    """Yield lines that say what was checked and what could not be."""
    if found.receipt is None:
        return
    yield f"recomputed: {count(found.audit.recomputed, 'verdict')} and the decision"
    yield from (f"attested only: {item}" for item in found.audit.attested)
    yield f"rehashed: {count(len(found.files.matching), 'file')}{' and the base' * found.files.base_matches} as judged"
    if (base := found.receipt.predicate.base) and not found.files.base_matches and not found.violations:
        why = f"its commit {base.revision:.12} pins it" if base.revision else "its folder was not found"
        yield f"not rehashed: the base; {why}"
    if found.files.absent:
        yield f"not found here: {some_of(found.files.absent)}"
    yield from (f"not verified by the run: {what}" for what in found.receipt.predicate.unverified)
    if found.signed_by:
        yield f"signed by: {found.signed_by[:16]}"
    elif not found.violations:
        unchecked = "its signature was not checked (--key)" if found.document.envelope else "it is not signed"
        yield f"{unchecked}, so this shows only that the receipt is consistent, and not who measured it"


def keygen(
    name: Annotated[Path, typer.Argument(help="The keys are written to NAME.key and NAME.pub.")] = Path("qlora"),
    as_json: JsonOption = False,
) -> None:
    """Make an Ed25519 key pair for signing receipts."""
    from pytest_qlora.gate.signing import generate_keys

    stem = str(name / "qlora" if name.is_dir() else name).removesuffix(".key").removesuffix(".pub")
    private, public = Path(f"{stem}.key"), Path(f"{stem}.pub")
    identity = generate_keys(private, public)
    lines = [
        f"private key: {private} (keep it out of version control)",
        f"public key: {public}",
        f"id: {identity[:16]}",
    ]
    show(lines, {"private": str(private), "public": str(public), "id": identity}, as_json=as_json)


def sign(
    receipt: ReceiptArgument = LATEST_RECEIPT,
    key: Annotated[
        Path | None, typer.Option(help="The private key's file. Default: the key's text in QLORA_SIGNING_KEY.")
    ] = None,
    as_json: JsonOption = False,
) -> None:
    """Sign a receipt that verifies. The DSSE envelope is written beside it."""
    from dataclasses import replace

    from pytest_qlora.gate import signing, verification
    from pytest_qlora.gate.reading import read_document

    private = signing.read_key(key) if key else os.environ.get("QLORA_SIGNING_KEY", "").encode()
    if not key and not private:
        raise BadInput(
            "name the private key with --key, or put its text in QLORA_SIGNING_KEY; `qlora keygen` makes one"
        )
    document = read_document(receipt)
    found = verification.verify(replace(document, envelope=None))
    if violations := found.violations:
        lines = ["REFUSED, and not signed:", *(f"  {violation}" for violation in violations)]
        show(lines, {"path": None, "violations": violations}, as_json=as_json)
        raise typer.Exit(1)
    path = signing.sign(document, private)
    lines = [f"signed: {path}", f"the decision is {found.decision}; a signature alone does not mean PROMOTE"]
    show(lines, {"path": str(path), "decision": found.decision, "violations": []}, as_json=as_json)
