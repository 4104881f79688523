"""Checks of the three layers of evaluation, beside gain and regression."""

from pytest_qlora.checks.cohorts import passes_every_row
from pytest_qlora.checks.preference import judge_prefers, reviewers_prefer

__all__ = ["judge_prefers", "passes_every_row", "reviewers_prefer"]
