"""The shipped example's rows."""

import itertools

from pytest_qlora.core.recipe import parse_recipe, read_tables
from pytest_qlora.data.reader import read_rows
from tests.support.project import REPOSITORY


def test_training_validation_and_cohort_rows_are_disjoint():
    recipe = parse_recipe(read_tables(REPOSITORY / "qlora.toml"), REPOSITORY / "qlora.toml")
    files = [recipe.data.train, recipe.cohorts["task"].validation, *(c.data for c in recipe.cohorts.values())]
    questions = [[row.questions()[-1] for row in read_rows(file, REPOSITORY, recipe.data)] for file in files]
    assert [len(set(asked)) for asked in questions[2:]] == [100] * 4
    for first, second in itertools.combinations(questions, 2):
        assert not set(first) & set(second)
