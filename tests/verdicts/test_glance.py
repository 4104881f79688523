"""A few rows may catch a control, and may never let it go."""

import pytest

from pytest_qlora.checks.recording import check
from pytest_qlora.core.evidence.growing import Growing
from pytest_qlora.core.verdict import Verdict, Violation


class Losses(Growing):
    lost: int


@check
def loses_nothing(losses):
    return Verdict("nothing lost", [Violation(code="mine.lost", message="lost")] * bool(losses.lost))


def test_a_violation_at_a_glance_needs_no_more_rows():
    glance = Losses(lost=1).as_a_glance(lambda: pytest.fail("the usual rows were measured"))
    assert [found.code for found in loses_nothing(glance).violations] == ["mine.lost"]


@pytest.mark.parametrize("lost", [0, 3])
def test_a_glance_without_a_violation_leaves_the_verdict_to_the_usual_rows(lost):
    usual = Losses(lost=lost)
    verdict = loses_nothing(Losses(lost=0).as_a_glance(lambda: usual))
    assert verdict.evidence is usual
    assert bool(verdict.violations) == bool(lost)
