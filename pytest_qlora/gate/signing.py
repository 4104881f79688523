"""Signing receipts and checking their signatures, with DSSE envelopes and Ed25519 keys."""

import copy
import json
import os
from pathlib import Path

from cryptography.exceptions import UnsupportedAlgorithm
from cryptography.hazmat.primitives import serialization as pem
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey, Ed25519PublicKey
from securesystemslib.dsse import Envelope
from securesystemslib.exceptions import Error as SigningError
from securesystemslib.signer import CryptoSigner, SSlibKey  # type: ignore[attr-defined]

from pytest_qlora.core import limits
from pytest_qlora.core.errors import BadInput
from pytest_qlora.core.files import json_digest, write_atomically, write_new
from pytest_qlora.core.verdict import Violation
from pytest_qlora.gate.reading import Document, envelope_beside, parse_object

PAYLOAD_TYPE = "application/vnd.in-toto+json"


def generate_keys(private: Path, public: Path) -> str:
    """Write a new key pair as PEM files, and return its key id."""
    if taken := [path for path in (private, public) if os.path.lexists(path)]:
        raise BadInput(f"{taken[0]} already exists, and a key is never overwritten")
    key = Ed25519PrivateKey.generate()
    texts = {
        private: [key.private_bytes(pem.Encoding.PEM, pem.PrivateFormat.PKCS8, pem.NoEncryption())],
        public: [key.public_key().public_bytes(pem.Encoding.PEM, pem.PublicFormat.SubjectPublicKeyInfo)],
    }
    write_new(texts, {private: 0o600})
    return str(SSlibKey.from_crypto(key.public_key()).keyid)


def read_key(path: Path) -> bytes:
    try:
        return limits.read_bytes(path, limits.TYPED)
    except OSError as error:
        raise BadInput(f"cannot read the key {path}: {error.strerror}") from None


def sign(document: Document, private_pem: bytes) -> Path:
    """Write the signed envelope beside the receipt, and return its path. Other signatures on the same bytes stay."""
    try:
        key = pem.load_pem_private_key(private_pem, password=None)
    except (ValueError, TypeError, UnsupportedAlgorithm):
        key = None
    if not isinstance(key, Ed25519PrivateKey):
        raise BadInput("the key is not an unencrypted Ed25519 private key in PEM; `qlora keygen` makes one")
    earlier = _read_envelope(document.envelope) if document.envelope else None
    envelope = earlier if earlier and earlier.payload == document.text else Envelope(document.text, PAYLOAD_TYPE, {})
    envelope.sign(CryptoSigner(key))
    path = document.envelope or envelope_beside(document.path)
    write_atomically(path, json.dumps(envelope.to_dict()) + "\n")
    return path


def public_key(path: Path) -> SSlibKey:
    try:
        key = pem.load_pem_public_key(read_key(path))
    except (ValueError, UnsupportedAlgorithm):
        key = None
    if not isinstance(key, Ed25519PublicKey):
        raise BadInput(f"{path} is not an Ed25519 public key in PEM; use the .pub file that `qlora keygen` made")
    return SSlibKey.from_crypto(key)


def signature_problem(document: Document, key: SSlibKey | None) -> Violation | None:
    """Return what is wrong with the signature, if anything. Without a key, only check the envelope's content."""
    if document.envelope is None:
        missing = f"there is no {envelope_beside(document.path).name} beside the receipt; `qlora sign` makes it"
        return Violation(code="signature.missing", message=missing) if key else None
    envelope = _read_envelope(document.envelope)
    if envelope is None or envelope.payload_type != PAYLOAD_TYPE:
        return Violation(code="signature.invalid", message=f"{document.envelope.name} is not an in-toto DSSE envelope")
    if envelope.payload != document.text and not _same_json(envelope.payload, document):
        message = f"the receipt differs from the one that was signed in {document.envelope.name}"
        return Violation(code="signature.other_receipt", message=message)
    try:
        if key:
            envelope.verify([key], 1)
    except SigningError:
        message = f"{document.envelope.name} has no valid signature by this key"
        return Violation(code="signature.invalid", message=message)
    return None


def _read_envelope(path: Path) -> Envelope | None:
    try:
        data = parse_object(limits.read_bytes(path, limits.RECEIPT), path)
        return Envelope.from_dict(copy.deepcopy(data))
    except (BadInput, OSError, SigningError, ValueError, KeyError, TypeError, AttributeError):
        return None


def _same_json(payload: bytes, document: Document) -> bool:
    """Whether the payload is the same JSON as the receipt. Git or a formatter may have changed the whitespace."""
    try:
        return json_digest(parse_object(payload, document.path)) == json_digest(document.statement)
    except BadInput:
        return False
