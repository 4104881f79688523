"""The verdicts on predicted memory."""

import pytest

from pytest_qlora import checks
from pytest_qlora.subjects.plan.evidence import Preflight, ShapeBudget
from tests.support.verdicts import said


@pytest.mark.parametrize(
    ("usable", "typical", "worst", "expected"),
    [
        (90, (1, 1), (50, 30), ""),
        (89, (1, 1), (50, 30), "overage"),
        (89, (50, 30), (1, 1), "overage"),
        (100, (1, 1), (1, 1), "nominal"),
        (99, (0, 1), (1, 1), "shapes"),
        (99, (1, 1), (1, 0), "shapes"),
    ],
)
def test_preflight(usable, typical, worst, expected):
    shapes = {"typical": typical, "worst": worst}
    budgets = [ShapeBudget(name=name, persistent_bytes=held, peak_bytes=most) for name, (held, most) in shapes.items()]
    found = Preflight(target="t", nominal_bytes=100, usable_bytes=usable, budgets=budgets)
    assert said(checks.will_fit(found, reserve=10)) == expected
