"""Checking an adapter's files without loading its base: the adapter-files contract."""

from pytest_qlora.subjects.declarations import Contract, Fixture

FIXTURES = {
    "adapter_files": Fixture(needs_candidate=True, keeps_engine=True),
}
CONTRACTS = {
    "adapter-files": Contract(fixtures=("adapter_files",), seconds=5, control_seconds=3),
}
