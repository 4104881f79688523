"""The tally by which CI knows that every code was provoked."""

import pytest

from pytest_qlora import checks
from pytest_qlora.core.verdict import Violation
from pytest_qlora.gate.recomputing import evidence_of, recompute
from tests.docs import source_codes
from tests.subjects.quality.test_cohort_checks import cohort
from tests.support import provoked
from tests.support.project import REPOSITORY

SUITE = """
import pytest
from pytest_qlora.core.verdict import Violation
from tests.docs import source_codes
from tests.support.provoked import EXEMPT

def give(*codes):
    assert [Violation(code=code, message="") for code in codes]

@pytest.mark.end_to_end
def test_most():
    give(*source_codes.codes() - EXEMPT.keys() - {"file.added", "file.missing"})

@pytest.mark.end_to_end
def test_the_rest():
    give("file.added", "file.missing")

def test_unmarked():
    give("file.added")

@pytest.mark.end_to_end
@pytest.mark.hand_made
def test_by_hand():
    give("file.missing")
"""


def test_only_codes_of_the_source_are_exempt():
    assert provoked.EXEMPT.keys() <= source_codes.codes()


@pytest.mark.parametrize(
    ("arguments", "status", "said"),
    [
        (["--show-codes"], 0, "file.added * 1 *::test_the_rest"),
        (["-k", "not the_rest"], 1, "FAILED: no passing test provoked file.added, file.missing"),
    ],
)
def test_a_run_that_leaves_a_code_out_fails_and_names_it(pytester, monkeypatch, arguments, status, said):
    monkeypatch.setenv("PYTHONPATH", str(REPOSITORY))
    pytester.makeconftest("from tests.conftest import pytest_addoption, pytest_configure")
    pytester.makeini("[pytest]\nmarkers =\n  end_to_end\n  hand_made")
    pytester.makepyfile(SUITE)
    result = pytester.runpytest("--every-code", *arguments)
    assert (result.ret, result.parseoutcomes().get("failed")) == (status, None)
    result.stdout.fnmatch_lines([said])


def test_changed_or_recomputed_evidence_and_a_mere_warning_do_not_count():
    lost, unlearnt = cohort((100, 1, 0, {})), cohort((100, 0, 0, {}))
    excused = lost.model_copy(update={"single_purpose": True})
    with provoked.watching(provoked.warning_codes()) as given:
        assert checks.does_not_regress(excused, by_more_than=0.1).warnings[0].code == "regression.breach"
        assert recompute("does_not_regress", {"by_more_than": 0.1}, evidence_of(lost)).violations
        assert checks.does_not_regress(unlearnt, by_more_than=0.1).warnings
        assert checks.improves(unlearnt, by_at_least=0.1).violations
        assert checks.does_not_regress(lost.model_copy(), by_more_than=0.1).violations
        Violation(code="file.added", message="")
    assert given == {"regression.protects_nothing", "gain.too_small"}
