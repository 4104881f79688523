"""Adapters against each other, and against a prompted base."""

from pytest_qlora.subjects.declarations import Contract, Fixture

FIXTURES = {
    "against": Fixture(needs_candidate=True, tables=("cohorts",), keeps_engine=True),
}
CONTRACTS = {
    "baselines": Contract(fixtures=("against",), runs_after="task-floor"),
}
