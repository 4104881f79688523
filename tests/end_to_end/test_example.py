"""The shipped example's rows."""

import itertools

from pytest_qlora.core.recipe import parse_recipe, read_tables
from pytest_qlora.data.reader import read_rows
from pytest_qlora.subjects.quality.starters import starters
from tests.support.project import REPOSITORY


def test_training_validation_and_cohort_rows_are_disjoint():
    recipe = parse_recipe(read_tables(REPOSITORY / "qlora.toml"), REPOSITORY / "qlora.toml")
    files = [recipe.data.train, recipe.cohorts["task"].validation, *(c.data for c in recipe.cohorts.values())]
    questions = [[row.question for row in read_rows(file, REPOSITORY, recipe.data)] for file in files]
    assert [len(set(asked)) for asked in questions[2:]] == [100, 100, 300, 300, 300, 300]
    for first, second in itertools.combinations(questions, 2):
        assert not set(first) & set(second)


def test_its_starters_are_the_shipped_ones_at_a_length_that_shows_behaviour():
    cohorts = parse_recipe(read_tables(REPOSITORY / "qlora.toml"), REPOSITORY / "qlora.toml").cohorts
    used = [starter for starter in starters() if starter.name in cohorts and cohorts[starter.name].starter]
    assert len(used) >= 3
    for starter in used:
        table = cohorts[starter.name]
        assert (REPOSITORY / table.data).read_bytes() == starter.file.read_bytes()
        assert table.scorer == starter.scorer
        assert table.answer_room >= 64
