"""The fixture of the preflight contract."""

import pytest

from pytest_qlora.lab.faults import Fault
from pytest_qlora.lab.lab import Lab
from pytest_qlora.subjects.plan import measure
from pytest_qlora.subjects.plan.evidence import Preflight


@pytest.fixture
def preflight(_lab: Lab, planted: Fault | None) -> Preflight:
    """The recipe's predicted memory on its target GPU, from the base's config alone."""
    return measure.preflight(_lab, planted)


def pytest_collection_modifyitems(items: list[pytest.Item]) -> None:
    """Run the preflight first, because it is only useful before any weights have been loaded."""
    items.sort(key=lambda item: "preflight" not in getattr(item, "fixturenames", ()))
