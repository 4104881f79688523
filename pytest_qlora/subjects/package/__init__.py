"""Building the package that ships, and checking that it loads in a fresh interpreter."""

from pytest_qlora.subjects.declarations import Contract, Fixture

FIXTURES = {
    "package": Fixture(needs_candidate=True, tables=("cohorts",), keeps_engine=True, starts_fresh_interpreter=True),
}
CONTRACTS = {
    "clean-load": Contract(fixtures=("package",), seconds=45, control_seconds=3),
}
