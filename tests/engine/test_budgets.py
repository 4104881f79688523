"""A reply is not scored where it was cut if more tokens could change its score."""

import random

import pytest

from pytest_qlora import checks
from pytest_qlora.engine.evidence import CompleteJob
from pytest_qlora.lab.workers import Workers
from pytest_qlora.subjects.quality.evidence import Answer, CohortScores, Pair
from pytest_qlora.subjects.quality.measure.cohorts import Cohorts
from pytest_qlora.subjects.quality.measure.habits import Habits
from tests.support import families

RIGHT, WRONG = Answer(score=1, text="yes", tokens=20), Answer(score=0, text="no", tokens=20)
RAMBLES = Answer(score=0, text="Well, now", truncated=True, tokens=64)
BEGUN = Answer(score=0, text="ye", truncated=True, unfinished=True, tokens=64)
THINKING = Answer(score=0, text="", reasoning="Hm", truncated=True, open_thought=True, unfinished=True, tokens=64)


def cohort(*sides):
    pairs = [Pair(line=at, prompt=f"q{at}", base=base, adapter=adapter) for at, (base, adapter) in enumerate(sides)]
    return CohortScores(name="task", scorer="exact", pairs=pairs, max_new_tokens=64, batch_size=8, leakage_checked=True)


@pytest.mark.parametrize(
    ("sides", "gain", "regression"),
    [
        ([(RAMBLES, RIGHT)] * 60, "held", "held"),
        ([(THINKING, RIGHT)] * 60, "inconclusive", "held"),
        ([(BEGUN, RIGHT)] * 60, "inconclusive", "held"),
        ([(THINKING, RIGHT)] * 5 + [(WRONG, RIGHT)] * 55, "held", "held"),
        ([(WRONG, BEGUN)] * 60, "inconclusive", "held"),
        ([(THINKING, WRONG)] * 60, "violated", "inconclusive"),
        ([(THINKING, THINKING)] * 60, "violated", "inconclusive"),
        ([(RIGHT, BEGUN)] * 60, "violated", "inconclusive"),
        ([(RIGHT, RAMBLES)] * 60, "violated", "violated"),
        ([(RIGHT, THINKING)] * 60, "violated", "violated"),
    ],
)
def test_a_verdict_that_cuts_could_explain_is_inconclusive(sides, gain, regression):
    verdicts = (
        checks.improves(cohort(*sides), by_at_least=0.1),
        checks.does_not_regress(cohort(*sides), by_more_than=0.1),
    )
    assert [verdict.status for verdict in verdicts] == [gain, regression]
    assert all("max_new_tokens = 64" in str(v.doubt) for v in verdicts if v.status == "inconclusive")


@pytest.mark.parametrize(
    ("circle", "length", "stuck"),
    [(3, 520, False), (3, 540, True), (700, 1100, False), (700, 1230, True), (4096, 4096, False)],
)
def test_reasoning_is_not_continued_once_it_loops(circle, length, stuck):
    from pytest_qlora.engine.worker.budget import _is_stuck

    once = random.Random(0).choices(range(1000), k=circle)
    assert _is_stuck([once[at % circle] for at in range(length)]) is stuck


def test_a_failed_task_shows_the_answers_where_both_sides_score_nothing():
    said = Answer(score=0, text="something else")
    assert '"something else"' in str(checks.improves(cohort(*[(WRONG, said)] * 60), by_at_least=0.1))


@pytest.mark.thorough
def test_a_base_that_is_right_after_thinking_leaves_no_gain(judging):
    project = judging("qwen3+knows")
    scores = Cohorts(project.lab())["task"]
    assert (scores.base_score, scores.adapter_score) == (1, 1)
    assert min(pair.base.reasoning_tokens for pair in scores.pairs) > 64
    assert checks.improves(scores, by_at_least=0.1).violations[0].code == "gain.too_small"

    project.recipe["cohorts"]["task"]["max_new_tokens"] = 32
    scores = Cohorts(project.lab())["task"]
    assert {pair.base.tokens for pair in scores.pairs} == {32}
    assert checks.improves(scores, by_at_least=0.1).doubt.code == "gain.inconclusive"


@pytest.mark.thorough
def test_the_beginning_of_the_reference_is_continued_and_a_ramble_is_not(judging):
    project = judging("llama+tools")
    project.recipe["cohorts"]["task"]["answer_tokens"] = 1
    scores = Cohorts(project.lab())["task"]
    assert scores.adapter_score == 1
    assert {(pair.base.text, pair.base.truncated) for pair in scores.pairs if "send" not in pair.reference} == {
        ("no", True)
    }


@pytest.mark.thorough
@pytest.mark.parametrize(("name", "status"), [("qwen3+thinks", "held"), ("qwen3+forgets", "violated")])
def test_a_model_that_no_longer_thinks_is_caught_in_the_mode_that_is_served(judging, name, status):
    project = judging(name, "habits")
    project.write_rows("other.jsonl", families.rows([], answer="no idea"))
    project.recipe["cohorts"]["other"] = {"data": "other.jsonl"}
    outcome = project.run("-k", "reasoning")
    assert outcome.statuses("habits") == [status], outcome.text
    assert (
        outcome.statuses("habits", "SkipsThinking") + outcome.statuses("habits", "NeverClosesThought") == ["caught"] * 2
    )

    project.recipe["base"]["chat_template_kwargs"] = {"enable_thinking": False}
    lab = project.lab()
    assert checks.does_not_regress(Habits(lab, None)["reasoning"], by_more_than=0.2).status == "not_applicable"


@pytest.mark.thorough
@pytest.mark.hand_made
def test_the_controls_of_reasoning_escape_where_nothing_is_planted(judging, monkeypatch):
    measure_all = Workers.measure_all

    def unbent(self, jobs):
        bare = {"steering": None, "adapter": None, "max_new_tokens": 200, "answer_tokens": None}
        return measure_all(self, [j.model_copy(update=bare) if isinstance(j, CompleteJob) else j for j in jobs])

    monkeypatch.setattr(Workers, "measure_all", unbent)
    project = judging("qwen3+thinks", "habits")
    project.write_rows("other.jsonl", families.rows([], answer="no idea"))
    project.recipe["cohorts"]["other"] = {"data": "other.jsonl"}
    outcome = project.run("-k", "reasoning")
    assert [outcome.statuses("habits", name) for name in ("SkipsThinking", "NeverClosesThought")] == [["escaped"]] * 2
