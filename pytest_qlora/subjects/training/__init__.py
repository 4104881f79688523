"""Whether training is healthy, and whether it resumes correctly from a checkpoint."""

from pytest_qlora.subjects.declarations import Contract, Fixture

FIXTURES = {
    "brief_run": Fixture(tables=("lora", "data")),
    "training_run": Fixture(needs_candidate=True),
    "resumed_run": Fixture(tables=("lora", "data")),
}
CONTRACTS = {
    "training-health": Contract(fixtures=("training_run",), seconds=30, control_seconds=0),
    "resume": Contract(fixtures=("resumed_run",), seconds=20, control_seconds=0),
}
