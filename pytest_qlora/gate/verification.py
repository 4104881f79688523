"""Verifying a receipt without measuring anything: its signature, schema, consistency, checksum and files."""

import functools
import json
from dataclasses import dataclass, field
from pathlib import Path

import jsonschema

from pytest_qlora.core.errors import BadInput
from pytest_qlora.core.verdict import Violation
from pytest_qlora.gate.consistency import Audit, audit
from pytest_qlora.gate.decision import Decision
from pytest_qlora.gate.files import Places, Rehashed, locate, rehash
from pytest_qlora.gate.reading import Document, read_document
from pytest_qlora.gate.receipt import SCHEMA_FILE, Receipt, checksum_of

_MOST_SHOWN = 10


@dataclass
class Verification:
    document: Document
    violations: list[Violation] = field(default_factory=list)
    signed_by: str | None = None
    """The key's id, if a key was given and its signature is valid."""
    receipt: Receipt | None = None
    """None if the document does not fit the schema."""
    audit: Audit = field(default_factory=Audit)
    places: Places = field(default_factory=lambda: Places(None, None))
    files: Rehashed = field(default_factory=Rehashed)

    @property
    def decision(self) -> Decision:
        """The decision recomputed from the evidence. Never PROMOTE if verification failed."""
        return "HOLD" if self.violations and self.audit.decision == "PROMOTE" else self.audit.decision


def verify(
    document: Document,
    *,
    key: Path | None = None,
    project: Path | None = None,
    package: Path | None = None,
    files: bool = True,
) -> Verification:
    """Check a receipt, and collect every violation. With `files=False`, the files that it names are not hashed."""
    found = Verification(document)
    if key or document.envelope:  # The import is lazy, because every gate loads this module and most have no signature.
        from pytest_qlora.gate.signing import public_key, signature_problem

        signer = public_key(key) if key else None
        if problem := signature_problem(document, signer):
            found.violations.append(problem)
        elif signer:
            found.signed_by = signer.keyid
    if misfits := _schema_violations(document):
        found.violations += misfits
        return found

    receipt = found.receipt = document.receipt()
    found.audit = audit(receipt)
    found.violations += found.audit.violations
    if checksum_of(document.statement) != receipt.predicate.checksum:
        found.violations.append(Violation(code="receipt.checksum", message="it was changed after the run wrote it"))
    if files:
        found.places = locate(receipt, document.path, project, package)
        found.files = rehash(receipt, found.places)
        found.violations += found.files.violations
    return found


def readable_receipt(path: Path) -> tuple[Receipt, list[Violation]]:
    """Return a receipt that is intact enough to display, with any violations. Its files are not checked."""
    found = verify(read_document(path), files=False)
    unusable = ("receipt.schema", "evidence.missing", "evidence.unreadable")
    if found.receipt is None or any(violation.code in unusable for violation in found.violations):
        raise BadInput(f"{path} is damaged: {found.violations[0]}")
    return found.receipt, found.violations


def sound_receipt(path: Path) -> Receipt:
    """Return the receipt, or raise BadInput if it does not verify. Its files are not checked."""
    receipt, violations = readable_receipt(path)
    if violations:
        raise BadInput(f"{path} does not verify: {violations[0]}")
    return receipt


@functools.cache
def _validator() -> jsonschema.Draft202012Validator:
    return jsonschema.Draft202012Validator(json.loads(SCHEMA_FILE.read_bytes()))


def _schema_violations(document: Document) -> list[Violation]:
    messages = [f"{error.json_path}: {error.message[-160:]}" for error in _validator().iter_errors(document.statement)]
    if not messages:
        try:
            document.receipt()
        except BadInput as error:
            messages = [str(error)]
    return [Violation(code="receipt.schema", message=message) for message in messages[:_MOST_SHOWN]]
