"""Faults that show in a cohort's rows, slices and limits, scored on a real adapter."""

import math

import pytest

from pytest_qlora import checks
from pytest_qlora.subjects.package.measure import clean_load
from pytest_qlora.subjects.quality.measure.cohorts import Cohorts
from pytest_qlora.subjects.rank.measure import rank_frontier
from tests.support import tiny
from tests.support.adapters import edit_tensors, save, tuned
from tests.support.verdicts import codes, warned

pytestmark = [pytest.mark.thorough, pytest.mark.filterwarnings("ignore::UserWarning")]


def test_a_forgotten_skill_fails_its_slice_and_its_rows(project):
    project.write_rows("train.jsonl", tiny.rows("sort", 0, 200))
    rows = [row | {"skill": skill} for skill in ("copy", "sort") for row in tiny.rows(skill, 300, 64)]
    project.write_rows("skills.jsonl", rows)
    project.recipe["cohorts"]["skills"] = {"data": "skills.jsonl", "slice_by": "skill", "max_new_tokens": 3}
    scores = Cohorts(project.lab())["skills"]
    verdict = checks.does_not_regress(scores, by_more_than=0.3)
    assert (codes(verdict), warned(verdict)) == ({"regression.slice_breach"}, {"regression.slice_protects_nothing"})
    assert codes(checks.passes_every_row(scores, score_at_least=1)) == {"rows.failed"}


def test_limits_within_the_interval_decide_nothing(project):
    cohorts = Cohorts(project.lab())
    task, language = cohorts["task"], cohorts["language"]
    verdicts = {
        "gain": checks.improves(task, by_at_least=task.adapter_score - task.base_score),
        "floor": checks.reaches(task, at_least=task.adapter_score - 0.01),
        "regression": checks.does_not_regress(language, by_more_than=0.01),
    }
    for family, verdict in verdicts.items():
        assert (verdict.status, verdict.doubt.code) == ("inconclusive", f"{family}.inconclusive")


def test_a_cohort_that_the_base_fails_protects_nothing(project):
    verdict = checks.does_not_regress(Cohorts(project.lab())["task"], by_more_than=0.15)
    assert warned(verdict) == {"regression.protects_nothing"}


def test_a_cohort_of_training_rows_leaves_nothing_to_judge(project):
    project.write_rows("language.jsonl", tiny.rows("last", 0, 8))
    verdict = checks.does_not_regress(Cohorts(project.lab())["language"], by_more_than=0.15)
    assert (verdict.doubt.code, warned(verdict)) == ("evidence.empty", {"cohort.seen_in_training"})


def test_answers_that_are_cut_are_named(project):
    project.write_rows("train.jsonl", tiny.rows("sort", 0, 200))
    project.recipe["cohorts"]["language"]["max_new_tokens"] = 1
    assert "cohort.truncated" in warned(checks.does_not_regress(Cohorts(project.lab())["language"], by_more_than=0.15))


def test_an_adapter_that_the_engine_does_not_take_is_named(project, tiny_base):
    adapter = save(tuned(tiny_base, alora_invocation_tokens=[5]), project.root / "adapter")
    cohorts = {"task": project.recipe["cohorts"]["task"]}
    project.recipe = {"base": {"model": str(tiny_base)}, "adapter": {"path": str(adapter)}, "cohorts": cohorts}
    assert "cohort.slow_path" in warned(checks.improves(Cohorts(project.lab())["task"], by_at_least=0.1))


def test_a_rank_is_never_chosen_on_rows_that_gate_promotion(project):
    verdict = checks.justifies_rank(rank_frontier(project.lab()), on="language", noise=0.01)
    assert (verdict.status, verdict.doubt.code) == ("inconclusive", "rank.no_validation_rows")


def test_a_package_with_a_weight_that_is_not_finite_does_not_load_cleanly(project):
    adapter = project.copy_of_the_candidate("theirs")
    edit_tensors(adapter, lambda tensors: tensors | {min(tensors): tensors[min(tensors)] * math.nan})
    project.recipe["adapter"] = {"path": "theirs"}
    project.recipe["cohorts"] = {"task": project.recipe["cohorts"]["task"]}
    assert codes(checks.improves(Cohorts(project.lab())["task"], by_at_least=0.1)) == {"evidence.not_finite"}
    assert "load.tensors" in codes(checks.loads_cleanly(clean_load(project.lab())))
