"""Checking that this machine and its libraries can run the recipe."""

from pytest_qlora.subjects.declarations import Contract

CONTRACTS = {
    "environment": Contract(fixtures=("environment",), seconds=5, control_seconds=0),
}
