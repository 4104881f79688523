"""What a run measures, and the summary that it prints."""

import pytest

from pytest_qlora.gate.decision import Judgement, Planned, Result, Run, decide
from pytest_qlora.gate.receipt import Predicate
from pytest_qlora.lab.workers import Workers
from pytest_qlora.report import terminal


def test_one_contract_measures_only_what_it_reads(project, monkeypatch):
    labels, measure_all = [], Workers.measure_all

    def noting(self, jobs):
        labels.extend(job.label for job in jobs)
        return measure_all(self, jobs)

    monkeypatch.setattr(Workers, "measure_all", noting)
    outcome = project.run(paths=["contracts/test_task_gain.py"])
    assert outcome.code == 0
    assert {label.rpartition(" on ")[2] for label in labels if label.startswith("scoring")} == {"task"}


def test_the_decision_and_the_adapter_come_first_and_each_failure_is_shown_once(router):
    outcome = router.gate()
    _, decision, adapter, *rest = outcome.text.partition("= qlora =")[2].splitlines()
    assert (decision[:7], adapter[:8]) == ("REJECT:", "Adapter ")
    assert outcome.text.count("regression.breach") == 1
    assert any('"intent"' in line and "reference" in line for line in rest)
    assert "there is no floor" in outcome.text


def test_no_task_answers_is_listed_before_the_other_habits_that_it_breaks():
    def violated(contract, cohort):
        judged = Judgement.model_construct(check="does_not_regress", cohort=cohort)
        return Result.model_construct(contract=contract, status="violated", message=cohort, judgements=[judged])

    ran = [("regression", "knowledge"), ("habits", "habits.language"), ("habits", "habits.no_task_answers")]
    told = terminal._failures(Predicate.model_construct(results=[violated(*each) for each in ran]))
    assert [result.message for result in told] == ["habits.no_task_answers", "habits.language", "knowledge"]


@pytest.mark.parametrize(
    ("statuses", "changes", "why"),
    [
        (["inconclusive", "caught"], {}, "the contract c was inconclusive"),
        (["skipped", "skipped"], {}, "the contract c was skipped (and 1 more reason)"),
        (["error", "caught"], {}, "the contract c ended in an error"),
        (["held", "escaped"], {}, "the control Fault of c escaped: its planted fault was not caught"),
        (["held", "not_applicable"], {}, "no control shows that the contract c can fail"),
        (["held"], {}, "the contract c did not run in full"),
        (["held", "caught"], {"required": ["c", "d"]}, "the required contract d was not collected"),
        (["held", "caught"], {"problems": ["a\x1b[2J\nchanged"]}, "a\\x1b[2J changed"),
    ],
)
def test_the_first_line_of_a_hold_says_why_the_adapter_is_not_promoted(statuses, changes, why):
    planned = [
        Planned(id="f::a", contract="c", case="f::a"),
        Planned(id="f::b", contract="c", case="f::a", control="Fault"),
    ]
    results = [Result(**dict(item), status=status) for item, status in zip(planned, statuses, strict=False)]
    run = Run(**{"required": ["c"], "waived": {}, "cohorts": [], "planned": planned, "results": results} | changes)
    decision, reasons = decide(run)
    line = terminal.decision_line(Predicate.model_construct(**dict(run), decision=decision, reasons=reasons))
    assert line == f"HOLD: the adapter is not promoted, because {why}"


def test_a_crash_keeps_its_traceback(project):
    project.use()
    project.add_contract("mine", "def test_it(candidate):\n    return 1 / 0\n")
    assert "return 1 / 0" in project.gate().text


def test_an_inconclusive_control_is_caught_only_if_it_names_that_code(project):
    project.use()
    project.add_contract(
        "mine",
        """
        @pytest.mark.control(faults.ZeroedAdapter(), violates="gain.too_small")
        @pytest.mark.control(faults.ZeroedAdapter(), violates=("gain.too_small", "gain.inconclusive"))
        def test_it(cohorts):
            assert checks.improves(cohorts["task"], by_at_least=0)
        """,
    )
    results = project.run().receipt["predicate"]["results"]
    assert {r["violates"]: r["status"] for r in results if r["control"]} == {
        "gain.too_small": "escaped",
        "gain.too_small or gain.inconclusive": "caught",
    }
