"""Promoting a verified package to a release, and rolling back to an earlier release."""

import shutil
from pathlib import Path

from pytest_qlora.core.errors import BadInput, QloraError
from pytest_qlora.core.files import building, file_digest
from pytest_qlora.core.text import some_of
from pytest_qlora.core.verdict import Violation
from pytest_qlora.gate.files import Places, rehash
from pytest_qlora.gate.reading import RECEIPT, envelope_beside, read_document
from pytest_qlora.gate.receipt import Receipt, checksum_of, is_receipt
from pytest_qlora.gate.releases import Releases, flush
from pytest_qlora.gate.verification import Verification


class Refused(QloraError):
    """A promotion or rollback was refused because of these violations, and nothing was changed."""

    def __init__(self, *violations: Violation) -> None:
        self.violations = list(violations)
        super().__init__("; ".join(map(str, violations)))


def promote(verified: Verification, releases: Releases, model_card: str) -> str:
    """Store a verified package as the current release, and return its version.

    A receipt that has been promoted before keeps its version.
    """
    receipt, source = verified.receipt, verified.places.shipped
    if verified.violations or receipt is None:
        raise Refused(*verified.violations)
    if verified.decision != "PROMOTE":
        message = f"the decision is {verified.decision}: {some_of(receipt.predicate.reasons, 1)}"
        raise Refused(Violation(code="promote.decision", message=message))
    if source is None:
        message = f"the files of {receipt.package or 'the candidate'} were not found; name their folder with --package"
        raise Refused(Violation(code="file.missing", message=message))
    with releases.locked():
        version = next((v for v in reversed(releases.versions()) if _is_release_of(releases.folder / v, receipt)), None)
        if version is None:
            version = releases.next_version()
            with building(releases.folder / version, exist_ok=False) as part:
                _write_release(part, verified, receipt, source, model_card)
        releases.move("promote", version)
    return version


def rollback(releases: Releases, version: str | None = None) -> str:
    """Make `version` current, or by default the version that the current one replaced. Return that version."""
    if releases.current() is None:
        raise BadInput(f"nothing has been promoted in {releases.folder}")
    with releases.locked():
        if (version := version or releases.before_current()) is None:
            raise BadInput(f"{releases.current()} replaced no earlier version, so there is none to go back to")
        if version not in releases.versions():
            raise BadInput(f"{releases.folder} has no version {version}; it has {some_of(releases.versions(), 10)}")
        if damage := damage_of(releases.folder / version):
            raise Refused(*damage)
        releases.move("rollback", version)
    return version


def promoted_folder(releases: Releases) -> Path | None:
    """Return the current release's folder, for use as a baseline, or None if nothing is promoted."""
    if (version := releases.current()) is None:
        return None
    if damage := damage_of(releases.folder / version):
        raise BadInput(f"the promoted {version} is not as it was judged: {damage[0]}")
    return releases.folder / version


def damage_of(version: Path) -> list[Violation]:
    """List the ways in which a release has changed since it was promoted.

    Only hashes are checked, so that a rollback still works if a later pytest-qlora would judge differently.
    """
    try:
        document = read_document(version / RECEIPT)
        receipt = document.receipt()
    except BadInput as error:
        return [Violation(code="receipt.schema", message=str(error))]
    if checksum_of(document.statement) != receipt.predicate.checksum or receipt.predicate.decision != "PROMOTE":
        return [Violation(code="receipt.checksum", message=f"{document.path} was changed after its promotion")]
    return rehash(receipt, Places(None, version)).violations


def _is_release_of(version: Path, receipt: Receipt) -> bool:
    """Whether this version is an undamaged release of the receipt."""
    file = version / RECEIPT
    return is_receipt(file) and receipt.predicate.checksum.encode() in file.read_bytes() and not damage_of(version)


def _write_release(folder: Path, verified: Verification, receipt: Receipt, source: Path, model_card: str) -> None:
    """Write a release's files into `folder`, read-only and synced to disk."""
    for name, digest in receipt.shipped.items():
        (folder / name).parent.mkdir(exist_ok=True)
        shutil.copyfile(source / name, folder / name)
        if file_digest(folder / name) != digest:  # The copy is hashed, because the copy is what ships.
            raise Refused(Violation(code="file.changed", message=f"{source / name} changed while it was copied"))
    (folder / RECEIPT).write_bytes(verified.document.text)
    if verified.document.envelope:
        shutil.copyfile(verified.document.envelope, envelope_beside(folder / RECEIPT))
    (folder / "README.md").write_text(model_card, "utf-8")
    (folder / "requirements.lock").write_bytes(_lock_file_content(verified, receipt))
    for path in folder.rglob("*"):
        if path.is_file():
            path.chmod(0o444)
        flush(path)
    flush(folder)


def _lock_file_content(verified: Verification, receipt: Receipt) -> bytes:
    """Return the project's lock file if the run pinned one, or else a list of the versions that the run used."""
    run, project = receipt.predicate, verified.places.project
    named = run.recipe.get("environment", {}).get("lock")
    if project and named in verified.files.matching:
        return Path(project, named).read_bytes()
    versions = dict(run.environment.libraries) if run.environment else {}
    head = f"# The versions that this adapter was judged with, on Python {versions.pop('python', 'unknown')}.\n"
    return (head + "".join(f"{name}=={version}\n" for name, version in sorted(versions.items()))).encode()
