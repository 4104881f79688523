"""Compares adapters with each other and with a prompted base, for `qlora compare` and the `baselines` contract."""

from pytest_qlora.subjects.declarations import Contract, Fixture

FIXTURES = {
    "against": Fixture(needs_candidate=True, tables=("cohorts",), keeps_engine=True),
}
CONTRACTS = {
    "baselines": Contract(fixtures=("against",), runs_after="task-floor"),
}
