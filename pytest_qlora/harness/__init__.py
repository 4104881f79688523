"""The pytest side of the gate: it collects contracts and controls, runs them, and writes the receipt."""

from pytest_qlora.subjects.declarations import Fixture

FIXTURES = {
    "candidate": Fixture(needs_candidate=True),
    "probe": Fixture(needs_candidate=True),
    "quantized_model": Fixture(isolated=False),
}
