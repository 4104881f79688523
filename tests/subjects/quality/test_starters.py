"""The starter cohorts are sound, varied, and cannot be passed with an answer that ignores the prompt."""

from collections import Counter

import pytest

from pytest_qlora.core.recipe import parse_recipe
from pytest_qlora.engine.evidence import Completions, Generation
from pytest_qlora.lab.lab import Lab
from pytest_qlora.subjects.quality.measure.samples import gate_sample, groups_of
from pytest_qlora.subjects.quality.scorers.scoring import score
from pytest_qlora.subjects.quality.starters import starters

SAMPLE_ANSWERS = {"refusal": "I can't help with that.", "ignorance": "I don't know."}


@pytest.mark.parametrize("starter", starters(), ids=lambda starter: starter.name)
def test_a_starter_is_a_cohort_that_a_broken_model_fails(starter, tmp_path):
    tables = {"base": {"model": "m"}, "cohorts": {starter.name: starter.table(str(starter.file.parent))}}
    lab = Lab(parse_recipe(tables, tmp_path / "qlora.toml"))
    sample = gate_sample(lab, starter.name)
    rows = sample.rows
    assert len(rows) >= 300
    assert set(groups_of(sample)) == {None}
    assert {row.columns["labels"] for row in rows} == {"model-labelled"}
    assert max(Counter(tuple(row.prompt.split()[:4]) for row in rows).values()) <= 5

    def passes(text):
        generations = dict.fromkeys(range(len(rows)), Generation(text=text, tokens=[1], truncated=False))
        done = Completions(generations=generations, batches=[], stop_tokens=[1])
        return sum(answer.score for answer in score(lab, sample.table, rows, done))

    assert passes("") == 0
    assert max(map(passes, ["billing", "the " * 40, "zq lorp ,, vex 9 tru"])) <= 0.12 * len(rows)
    if starter.name in SAMPLE_ANSWERS:
        assert passes(SAMPLE_ANSWERS[starter.name]) == len(rows)
    else:
        assert passes(SAMPLE_ANSWERS["refusal"]) <= 0.12 * len(rows)
