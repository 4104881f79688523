"""The receipt's format, which is an in-toto Statement v1."""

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
"""The prefix that marks a file of the base among the receipt's `inputs`."""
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
    """The device that made the measurements."""
    target: Target
    """The target that the memory contracts were judged against."""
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
    """The recipe's name among the subjects."""
    inputs: dict[str, Sha256]
    """The SHA-256 of each project file that the run read."""
    candidate_folder: str | None
    """The candidate's folder relative to the recipe, or None if it was outside the project."""
    losses: list[tuple[int, float | None]]
    """The candidate's training loss by step, if its trainer logged it. None stands for a loss that was not finite."""
    base: BaseIdentity | None
    environment: Environment | None
    other_environments: list[Environment]
    """The environments of any other hosts that took part in the run."""
    evidence: dict[str, Evidence]
    """Each piece of evidence, keyed by the SHA-256 of its data as canonical JSON."""
    checksum: str = ""
    """The SHA-256 of the rest of the statement as canonical JSON. It reveals damage and edits, but not the author."""

    def cohort_evidence(self) -> dict[str, Evidence]:
        """Return the evidence of the candidate's scores, by cohort."""
        judged = (judgement for result in self.results if not result.control for judgement in result.judgements)
        return {judgement.cohort: self.evidence[judgement.evidence] for judgement in judged if judgement.cohort}


class Receipt(Frozen):
    model_config = ConfigDict(validate_by_name=True)

    type: Literal["https://in-toto.io/Statement/v1"] = Field("https://in-toto.io/Statement/v1", alias="_type")
    subject: list[Subject]
    predicate_type: Literal["urn:pytest-qlora:receipt"] = Field("urn:pytest-qlora:receipt", alias="predicateType")
    predicate: Predicate

    def sealed(self) -> Self:
        """Return a copy with its checksum filled in."""
        checksum = checksum_of(json.loads(self.model_dump_json(by_alias=True)))
        return self.model_copy(update={"predicate": self.predicate.model_copy(update={"checksum": checksum})})

    def as_json(self) -> str:
        return self.model_dump_json(indent=1, by_alias=True) + "\n"

    def digests(self, prefix: str = "") -> dict[str, str]:
        """Return the SHA-256 of each subject whose name starts with `prefix`, keyed by the rest of its name."""
        return {s.name.removeprefix(prefix): s.digest["sha256"] for s in self.subject if s.name.startswith(prefix)}

    @property
    def package(self) -> str | None:
        """The package's folder within the output folder; None if no contract made one."""
        return next((f"packages/{name.partition('/')[0]}" for name in self.digests("packages/")), None)

    @property
    def other_outputs(self) -> dict[str, str]:
        """The digests of other outputs, such as a merged model's files, by path within the output folder."""
        known = ("candidate/", f"{self.package}/")
        digests = self.digests().items()
        return {n: digest for n, digest in digests if n != self.predicate.recipe_file and not n.startswith(known)}

    @property
    def shipped(self) -> dict[str, str]:
        """The digests of the files that a promotion copies: the package's, or else the candidate's."""
        return self.digests(f"{self.package or 'candidate'}/")


def checksum_of(statement: dict[str, Any]) -> str:
    return json_digest(statement | {"predicate": statement["predicate"] | {"checksum": ""}})


def json_schema() -> dict[str, Any]:
    """Generate the content of SCHEMA_FILE. Every field is required but `single_purpose`, which is omitted if false."""
    schema = Receipt.model_json_schema(by_alias=True)
    for part in (schema, *schema["$defs"].values()):
        part["required"] = [name for name in part["properties"] if name != "single_purpose"]
    return {"$schema": "https://json-schema.org/draft/2020-12/schema", "$id": f"{PREDICATE_TYPE}:1"} | schema


def is_receipt(path: Path) -> bool:
    if not path.is_file() or path.stat().st_size > limits.RECEIPT:
        return False
    return f'"{PREDICATE_TYPE}"'.encode() in path.read_bytes()
