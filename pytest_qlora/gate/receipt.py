"""The receipt: an in-toto Statement v1."""

import json
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import ConfigDict, Field

from pytest_qlora.core import limits
from pytest_qlora.core.files import json_digest
from pytest_qlora.core.frozen import Frozen
from pytest_qlora.gate.decision import Decision, Run
from pytest_qlora.lab.evidence import BaseIdentity

PREDICATE_TYPE = "urn:pytest-qlora:receipt"
BASE_FILE = "<base>/"
"""Among the inputs, it stands before the name of a file of the base."""
SCHEMA_FILE = Path(__file__).with_name("receipt.schema.json")

Sha256 = Annotated[str, Field(pattern="^[0-9a-f]{64}$")]


class Subject(Frozen):
    name: str
    digest: dict[Literal["sha256"], Sha256] = Field(min_length=1)


class Device(Frozen):
    kind: str
    name: str
    total_bytes: int


class Target(Frozen):
    name: str
    usable_bytes: int


class Environment(Frozen):
    device: Device
    """What measured."""
    target: Target
    """What the memory contracts were judged for."""
    dtype: str
    libraries: dict[str, str]
    variables: dict[str, str]


class Evidence(Frozen):
    kind: str
    source: Literal["measured", "predicted"]
    data: Any


class Predicate(Run):
    schema_version: Literal[1] = Field(1, alias="schema")
    decision: Decision
    reasons: list[str]
    unverified: list[str]
    finished: str
    recipe: dict[str, Any]
    recipe_file: str
    """The subject that is the recipe."""
    inputs: dict[str, Sha256]
    """SHA-256 of the project's files that the run read."""
    candidate_folder: str | None
    """Relative to the recipe; None if it lay elsewhere."""
    losses: list[tuple[int, float | None]]
    """Step and training loss of the candidate, where its trainer left them. None is a loss that was not finite."""
    base: BaseIdentity | None
    environment: Environment | None
    other_environments: list[Environment]
    """Those of further hosts that took part."""
    evidence: dict[str, Evidence]
    """By the SHA-256 of its data as canonical JSON."""
    checksum: str = ""
    """SHA-256 of the rest of the statement as canonical JSON. It shows damage and edits; only a signature shows who."""

    def cohort_evidence(self) -> dict[str, Evidence]:
        """The candidate's scores, by cohort."""
        judged = (judgement for result in self.results if not result.control for judgement in result.judgements)
        return {judgement.cohort: self.evidence[judgement.evidence] for judgement in judged if judgement.cohort}


class Receipt(Frozen):
    model_config = ConfigDict(validate_by_name=True)

    type: Literal["https://in-toto.io/Statement/v1"] = Field("https://in-toto.io/Statement/v1", alias="_type")
    subject: list[Subject]
    predicate_type: Literal["urn:pytest-qlora:receipt"] = Field("urn:pytest-qlora:receipt", alias="predicateType")
    predicate: Predicate

    def sealed(self) -> Self:
        checksum = checksum_of(json.loads(self.model_dump_json(by_alias=True)))
        return self.model_copy(update={"predicate": self.predicate.model_copy(update={"checksum": checksum})})

    def as_json(self) -> str:
        return self.model_dump_json(indent=1, by_alias=True) + "\n"

    def digests(self, prefix: str = "") -> dict[str, str]:
        """The subjects whose names start with `prefix`, by the rest of their names."""
        return {s.name.removeprefix(prefix): s.digest["sha256"] for s in self.subject if s.name.startswith(prefix)}

    @property
    def package(self) -> str | None:
        """The package's folder within the output folder; None if no contract made one."""
        return next((f"packages/{name.partition('/')[0]}" for name in self.digests("packages/")), None)

    @property
    def other_outputs(self) -> dict[str, str]:
        """Subjects such as a merged model's files, by their paths within the output folder."""
        known = ("candidate/", f"{self.package}/")
        digests = self.digests().items()
        return {n: digest for n, digest in digests if n != self.predicate.recipe_file and not n.startswith(known)}

    @property
    def shipped(self) -> dict[str, str]:
        """The files that a promotion copies: the package's, or else the candidate's."""
        return self.digests(f"{self.package or 'candidate'}/")


def checksum_of(statement: dict[str, Any]) -> str:
    return json_digest(statement | {"predicate": statement["predicate"] | {"checksum": ""}})


def json_schema() -> dict[str, Any]:
    """What SCHEMA_FILE holds. Every field is required but those that a writer leaves out at their default."""
    schema = Receipt.model_json_schema(by_alias=True)
    for part in (schema, *schema["$defs"].values()):
        part["required"] = [name for name in part["properties"] if name != "single_purpose"]
    return {"$schema": "https://json-schema.org/draft/2020-12/schema", "$id": f"{PREDICATE_TYPE}:1"} | schema


def is_receipt(path: Path) -> bool:
    if not path.is_file() or path.stat().st_size > limits.RECEIPT:
        return False
    return f'"{PREDICATE_TYPE}"'.encode() in path.read_bytes()
