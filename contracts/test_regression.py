"""The adapter must keep what the base did well. Every cohort of the recipe except the task is protected.

A limit is the largest allowed loss of score, so 0.15 is 15 points. At that limit, a healthy adapter needs about 300
rows to pass. An inconclusive result says how many rows would decide it.
"""

from pathlib import Path

import pytest

from pytest_qlora import checks, faults, read_recipe

LIMIT = 0.15
OTHER_LIMITS = {}  # Limits for single cohorts, such as {"refusal": 0.05}.

# The control of each starter plants the fault that the starter is meant to catch.
# The control of any other cohort uses an adapter with random weights.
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
