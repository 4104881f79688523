"""Whether a server accepts the adapter, and whether its answers really come from the adapter."""

from pytest_qlora.subjects.declarations import Contract, Fixture

FIXTURES = {
    "servable": Fixture(needs_candidate=True),
    "served": Fixture(needs_candidate=True, tables=("cohorts",)),
}
CONTRACTS = {
    "serving": Contract(fixtures=("servable", "served")),
}
