"""Predicting memory without a GPU: `qlora plan`, `qlora explain-oom` and the preflight contract."""

from pytest_qlora.subjects.declarations import Contract, Fixture

FIXTURES = {
    "preflight": Fixture(tables=("lora",)),
}
CONTRACTS = {
    "preflight": Contract(fixtures=("preflight",), seconds=20, control_seconds=3),
}
