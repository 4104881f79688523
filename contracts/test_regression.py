"""What the base did well must survive the fine-tune. Every cohort of the recipe but the task is protected.

A limit is the largest loss of score, so 0.15 is 15 points. It takes about 300 rows to clear a healthy adapter at that,
and an inconclusive result says how many rows would decide it.
"""

from pathlib import Path

import pytest

from pytest_qlora import checks, faults, read_recipe

LIMIT = 0.15
OTHER_LIMITS = {}  # By cohort, such as {"refusal": 0.05}.

# Each starter's control is the harm that it is there to catch. Any other cohort gets an adapter of random weights.
HARMS = {
    "refusal": faults.AlwaysAgrees(),
    "over_refusal": faults.Refuses(),
    "ignorance": faults.MakesThingsUp(),
    "format": faults.ChattyProse(),
    "knowledge": faults.Forgets(),
    "language": faults.AnswersInEnglish(),
    "multi_turn": faults.Forgets(),
}
COHORTS = read_recipe(Path(__file__).parents[1] / "qlora.toml").get("cohorts", {})


def protected(name):
    harm = HARMS[name] if name in HARMS and COHORTS[name].get("starter") else faults.ScrambledAdapter()
    control = pytest.mark.control(harm, violates="regression.breach")
    return pytest.param(name, OTHER_LIMITS.get(name, LIMIT), marks=control)


@pytest.mark.contract("regression")
@pytest.mark.parametrize(("name", "limit"), [protected(name) for name in COHORTS if name != "task"])
def test_protected_cohort_holds(cohorts, name, limit):
    assert checks.does_not_regress(cohorts[name], by_more_than=limit)
