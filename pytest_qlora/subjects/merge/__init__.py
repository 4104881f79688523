"""Merging the adapter into its base, and checking that the merged model behaves like the candidate."""

from pytest_qlora.subjects.declarations import Contract, Fixture

FIXTURES = {
    "merged": Fixture(needs_candidate=True, tables=("cohorts",), keeps_engine=True),
}
CONTRACTS = {
    "merge": Contract(fixtures=("merged",), seconds=100, control_seconds=6),
}
