"""Scoring the candidate's answers against the base's: task gain, the task's floor, regression and habits."""

from pytest_qlora.subjects.declarations import Contract, Fixture

FIXTURES = {
    "cohorts": Fixture(needs_candidate=True, tables=("cohorts",), keeps_engine=True),
    "habits": Fixture(needs_candidate=True, tables=("cohorts",), keeps_engine=True),
}
CONTRACTS = {
    "task-gain": Contract(fixtures=("cohorts",), seconds=15, control_seconds=10),
    "task-floor": Contract(fixtures=("cohorts",), runs_after="task-gain"),
    "regression": Contract(fixtures=("cohorts",), seconds=200, control_seconds=30),
    "habits": Contract(fixtures=("habits",), seconds=20, control_seconds=30),
}
