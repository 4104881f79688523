"""Reading a receipt file, which is untrusted input."""

import base64
import json
from collections import Counter
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from pytest_qlora.core import limits
from pytest_qlora.core.errors import BadInput
from pytest_qlora.gate.receipt import PREDICATE_TYPE, Receipt

RECEIPT = "receipt.json"


@dataclass(frozen=True)
class Document:
    """A receipt as it was read from its file, before any validation."""

    path: Path
    text: bytes
    statement: dict[str, Any]
    envelope: Path | None
    """The DSSE envelope that the receipt came in, or the one beside it."""

    def receipt(self) -> Receipt:
        try:
            return Receipt.model_validate(self.statement)
        except ValidationError as error:
            first = error.errors()[0]
            where = ".".join(map(str, first["loc"]))
            raise BadInput(f"{self.path} is not a receipt that this version reads: {where}: {first['msg']}") from None


def envelope_beside(receipt: Path) -> Path:
    return receipt.with_name(f"{receipt.name.removesuffix('.json')}.dsse.json")


def read_document(path: Path) -> Document:
    """Read a receipt. `path` is the receipt, its signed envelope, or a folder that contains receipt.json."""
    path = path / RECEIPT if path.is_dir() else path
    try:
        text = limits.read_bytes(path, limits.RECEIPT)
    except OSError as error:
        raise BadInput(f"cannot read {path}: {error.strerror}") from None
    statement = parse_object(text, path)
    envelope = envelope_beside(path) if envelope_beside(path).is_file() else None
    if "payload" in statement and "predicate" not in statement:
        try:
            text, envelope = base64.b64decode(statement["payload"], altchars=b"-_"), path
        except (ValueError, TypeError):
            raise BadInput(f"{path}: the envelope's payload is not base64") from None
        statement = parse_object(text, path)
    if statement.get("predicateType") != PREDICATE_TYPE and "predicate" not in statement:
        raise BadInput(f"{path} is not a receipt; a run of the contracts writes one to qlora-out/{RECEIPT}")
    return Document(path, text, statement, envelope)


def parse_object(text: bytes, path: Path) -> dict[str, Any]:
    """Parse a JSON object strictly: no repeated keys, NaN or unpaired surrogates."""
    try:
        parsed = limits.parse_json(text, object_pairs_hook=_refuse_repeated_keys, parse_constant=_refuse_constant)
        # This raises on an unpaired surrogate, which can be neither shown nor saved.
        json.dumps(parsed, ensure_ascii=False).encode()
    except ValueError as error:
        raise BadInput(f"{path} is not valid JSON: {error}") from None
    if not isinstance(parsed, dict):
        raise BadInput(f"{path} is not a receipt: it holds no JSON object")
    return parsed


def _refuse_repeated_keys(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    """Refuse a repeated key. Parsers differ on which value wins, so a reviewer might see the unchecked one."""
    found = dict(pairs)
    if len(found) < len(pairs):
        raise ValueError(f'the key "{Counter(key for key, _ in pairs).most_common(1)[0][0]}" occurs twice')
    return found


def _refuse_constant(name: str) -> None:
    raise ValueError(f"{name} is not a JSON number")
