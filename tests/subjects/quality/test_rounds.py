"""Rounds: their sizes, their share of the error, and the rows that they take."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from pytest_qlora.core.recipe import parse_recipe
from pytest_qlora.lab.lab import Lab
from pytest_qlora.stats.rounds import round_ends, round_error
from pytest_qlora.subjects.quality.measure.samples import gate_sample
from pytest_qlora.subjects.quality.scorers.scoring import cohort_problems


@given(st.integers(1, 100_000))
def test_the_rounds_reach_every_row_and_spend_five_percent_in_all(rows):
    ends = round_ends(rows)
    assert (ends[-1], ends) == (rows, sorted(set(ends)))
    assert sum(round_error(number + 1, len(ends)) for number in range(len(ends))) == pytest.approx(0.05)


def lab_with(folder, **table):
    lines = [f"question {at},{'first' if at < 150 else 'second'},{at // 7}" for at in range(300)]
    (folder / "rows.csv").write_text("\n".join(["prompt,topic,group", *lines]))
    cohort = {"data": "rows.csv", "scorer": "stop_rate", "starter": True} | table
    return Lab(parse_recipe({"base": {"model": "m"}, "cohorts": {"c": cohort}}, folder / "qlora.toml"))


def test_a_round_mixes_a_sorted_files_topics_and_parts_no_group(tmp_path):
    sample = gate_sample(lab_with(tmp_path), "c")
    parts = sample.parts()
    assert len(parts) == 3
    assert {row.columns["topic"] for row in parts[0].rows} == {"first", "second"}
    assert sum(len({row.columns["group"] for row in part.rows}) for part in parts) == 43
    assert sorted(row.line for part in parts for row in part.rows) == list(range(2, 302))


def test_a_starter_needs_a_scorer_of_what_is_said(tmp_path):
    (problem,) = cohort_problems(lab_with(tmp_path, scorer="likelihood"), "c")
    assert problem.startswith("cohorts.c.starter: needs a scorer that reads what the model says")
