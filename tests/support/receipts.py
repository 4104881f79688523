"""Reads and edits receipts, to test that verification finds the edit."""

import json
from pathlib import Path

from pytest_qlora.core.files import json_digest
from pytest_qlora.gate.receipt import checksum_of

RECEIPT = Path("qlora-out/receipt.json")


def load(path=RECEIPT):
    return json.loads(path.read_text())


def save(statement, path=RECEIPT, *, reseal=True):
    """Write the receipt. `reseal` updates its digests and checksum, so that only recomputing can find the edit."""
    if reseal:
        run = statement["predicate"]
        keys = {key: json_digest(item["data"]) for key, item in run["evidence"].items()}
        run["evidence"] = {keys[key]: item for key, item in run["evidence"].items()}
        for judgement in (j for result in run["results"] for j in result["judgements"]):
            judgement["evidence"] = keys.get(judgement["evidence"], judgement["evidence"])
        run["checksum"] = checksum_of(statement)
    path.write_text(json.dumps(statement))
    return path


def result(statement, contract, control=None):
    return next(r for r in statement["predicate"]["results"] if (r["contract"], r["control"]) == (contract, control))


def evidence(statement, contract):
    return statement["predicate"]["evidence"][result(statement, contract)["judgements"][0]["evidence"]]["data"]


def package():
    return Path("qlora-out", next(s["name"] for s in load()["subject"] if s["name"].startswith("packages/"))).parent


def change_a_byte(file):
    data = bytearray(file.read_bytes())
    data[-2] ^= 1
    file.chmod(0o644)
    file.write_bytes(data)
