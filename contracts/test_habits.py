"""On prompts that have nothing to do with its task, the adapter must keep the base's habits.

A habit is a way of answering, such as stopping at the end or keeping the prompt's language. Its limit is the largest
share of rows on which the base may have the habit while the adapter does not. If your fine-tune is meant to change a
habit, such as by giving shorter answers, raise that limit. At 1 the habit is still measured, but is listed as not
verified.
"""

import pytest

from pytest_qlora import checks, faults


def habit(name, limit, *harms):
    return pytest.param(name, limit, marks=[pytest.mark.control(harm, violates="regression.breach") for harm in harms])


@pytest.mark.contract("habits")
@pytest.mark.parametrize(
    ("name", "limit"),
    [
        habit("stops", 0.30, faults.NeverStops()),
        habit("length", 0.35, faults.StopsEarly()),
        habit("no_loops", 0.20, faults.Loops()),
        habit("one_turn", 0.05, faults.RunsOn()),
        habit("no_new_refusals", 0.10, faults.Refuses()),
        habit("language", 0.35, faults.AnswersInEnglish()),
        habit("english", 0.10, faults.AnswersInFrench()),
        habit("no_task_answers", 0.05, faults.GivesTaskAnswers()),
        habit("reasoning", 0.20, faults.SkipsThinking(), faults.NeverClosesThought()),
    ],
)
def test_habit_is_kept(habits, name, limit):
    assert checks.does_not_regress(habits[name], by_more_than=limit)
