"""Whether the LoRA rank is worth the memory that it costs."""

from pytest_qlora.subjects.declarations import Contract, Fixture

FIXTURES = {
    "frontier": Fixture(tables=("lora", "data", "cohorts"), keeps_engine=True),
}
CONTRACTS = {
    "rank-frontier": Contract(fixtures=("frontier",), seconds=80, control_seconds=3),
}
