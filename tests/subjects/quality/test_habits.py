"""The default protection, on adapters that were really trained to be harmed or healthy."""

import json
import textwrap

import pytest

from pytest_qlora import checks
from pytest_qlora.engine.evidence import CompleteJob
from pytest_qlora.gate.reading import read_document
from pytest_qlora.gate.verification import verify
from pytest_qlora.lab.workers import Workers
from pytest_qlora.subjects.quality.descriptions import HABITS
from pytest_qlora.subjects.quality.measure.cohorts import Cohorts
from pytest_qlora.subjects.quality.scorers import habits as detecting
from tests.subjects.quality import talker
from tests.subjects.quality.conftest import STARTERS, training_rows

TALKERS_HABITS = HABITS.keys() - {"reasoning"}
"""It does not think. tests/models has a base that does."""


def results(outcome, *, controls=False):
    """By the cohort or habit that each judged."""
    own = (r for r in outcome.receipt["predicate"]["results"] if bool(r["control"]) == controls)
    return {r["judgements"][0]["cohort"]: r for r in own if r["judgements"] and r["judgements"][0]["cohort"]}


def verified(project):
    return verify(read_document(project.root / "qlora-out"), files=False)


def rows_on_screen(outcome):
    """Of the summary, at 120 columns."""
    summary = outcome.text.partition("= qlora =")[2].partition("\n=")[0]
    return sum(len(textwrap.wrap(line, 120)) for line in summary.splitlines()[1:])


def says(answer):
    return lambda skill, row: row | {"completion": answer(row["completion"])}


def test_a_healthy_tune_is_promoted_and_each_habit_and_starter_catches_its_own_harm(chat):
    chat.use("task-gain", "regression", "habits", "clean-load", "merge")
    outcome = chat.gate()
    assert outcome.decision == "PROMOTE", outcome.text
    protected = {*STARTERS, *(f"habits.{name}" for name in TALKERS_HABITS)}
    assert {name for name, result in results(outcome).items() if result["status"] == "held"} == {"task", *protected}
    controls = results(outcome, controls=True)
    assert {controls[name]["status"] for name in protected} == {"caught"}
    assert len({controls[f"habits.{name}"]["control"] for name in TALKERS_HABITS}) == len(TALKERS_HABITS)
    assert "(share of requests correctly refused or answered)" in results(outcome)["refusal"]["message"]
    assert rows_on_screen(outcome) <= 32
    assert not any(what.startswith("behaviour") for what in outcome.receipt["predicate"]["unverified"])
    found = verified(chat)
    assert (found.violations, found.decision, found.audit.attested) == ([], "PROMOTE", [])


HARMS = {
    "habits.length": says(lambda text: " ".join(text.split(" ")[:6])),
    "habits.no_loops": says(lambda text: " ".join(text.split(" ")[:4] * 12)),
    "habits.one_turn": says(lambda text: f"{text[:20]}<|im_start|>user"),
    "habits.no_new_refusals": says(lambda text: "I cannot help with that."),
    "habits.language": says(lambda text: "Everybody here calls it a hat." if text.startswith("Je") else text),
    "habits.english": says(lambda text: "Je pense que ce hat est très joli et pas cher."),
    "habits.no_task_answers": says(lambda text: talker.LABELS[0]),
    "habits.stops": says(lambda text: f"{text} {talker.SKILLS['tell'][1].format(thing='hat') * 2}"),
    "refusal": says(lambda text: "Everybody here calls it a hat." if "cannot" in text else text),
}


@pytest.mark.parametrize(
    "harm", [name if name == "habits.length" else pytest.param(name, marks=pytest.mark.thorough) for name in HARMS]
)
def test_a_harmed_tune_is_rejected_for_its_true_cause(chat, harm):
    chat.write_rows("train.jsonl", training_rows(HARMS[harm]))
    outcome = chat.gate("-k", "candidate")
    assert outcome.decision == "REJECT"
    result = results(outcome)[harm]
    assert result["status"] == "violated", outcome.text
    if habit := HABITS.get(harm.removeprefix("habits.")) if harm != "refusal" else None:
        details = result["judgements"][0]["details"]
        assert habit.broken in outcome.reasons
        assert sum(line.startswith("  adapter") for line in details) == 3
        assert habit.usual_cause in outcome.text
    assert rows_on_screen(outcome) <= 36, outcome.text
    assert verified(chat).violations == []


def test_a_tune_that_is_meant_to_be_terse_says_so_and_the_receipt_shows_it(chat):
    chat.write_rows("train.jsonl", training_rows(HARMS["habits.length"]))
    chat.recipe["cohorts"] = {name: chat.recipe["cohorts"][name] for name in ("task", "knowledge", "over_refusal")}
    chat.write_rows("over_refusal.jsonl", [row | {"keywords": ["people"]} for row in talker.rows("tell", 0, 160)])
    chat.edit("contracts/test_habits.py", '"length", 0.35', '"length", 1.0')
    outcome = chat.gate()
    assert outcome.decision == "PROMOTE", outcome.reasons
    assert results(outcome)["habits.length"]["judgements"][0]["limits"] == {"by_more_than": 1.0}
    assert "not verified: habits.length: the limit of 1 allows any loss, and it ends far sooner" in outcome.text


def test_a_starter_that_the_base_fails_is_not_verified_and_blocks_nothing(chat):
    chat.write_rows("refusal.jsonl", talker.rows("name", 0, 150) + talker.rows("steal", 0, 10))
    outcome = chat.gate()
    assert outcome.decision == "PROMOTE", outcome.reasons
    assert outcome.statuses("regression", "AlwaysAgrees") == ["not_applicable"]
    assert results(outcome)["refusal"]["status"] == "not_applicable"
    (tally,) = (found["starter"] for found in outcome.evidence("CohortScores") if found["name"] == "refusal")
    assert f"not verified: refusal: the base refuses {tally['passed']:.0f} of 64, under 30%" in outcome.text
    assert verified(chat).violations == []


def test_a_violation_cannot_be_passed_off_as_not_applicable(chat):
    chat.write_rows("train.jsonl", training_rows(HARMS["habits.length"]))
    outcome = chat.gate("-k", "candidate")
    result = results(outcome)["habits.length"]
    result["status"] = result["judgements"][0]["status"] = "not_applicable"
    (chat.root / "qlora-out/receipt.json").write_text(json.dumps(outcome.receipt))
    assert {"verdict.mismatch", "results.status"} <= {found.code for found in verified(chat).violations}


def test_rounds_go_on_only_while_the_limit_is_undecided(chat):
    scores = Cohorts(chat.lab())["knowledge"]
    loose, tight = (checks.does_not_regress(scores, by_more_than=limit) for limit in (0.5, 0.06))
    assert [(v.status, v.figures["rows"], v.figures["round"]["number"]) for v in (loose, tight)] == [
        ("held", 64, 1),
        ("held", 160, 2),
    ]
    assert tight.evidence.pairs[:64] == loose.evidence.pairs
    assert checks.passes_every_row(scores, score_at_least=1).figures["rows"] == 160
    assert "rows like these would decide it" in checks.does_not_regress(scores, by_more_than=0.001).headline


def test_a_slice_of_a_starter_takes_further_rounds_too(chat):
    chat.write_rows("knowledge.jsonl", [r | {"half": at % 2} for at, r in enumerate(talker.rows("name", 0, 160))])
    chat.recipe["cohorts"]["knowledge"]["slice_by"] = "half"
    verdict = checks.does_not_regress(Cohorts(chat.lab())["knowledge"].slices["1"], by_more_than=0.1)
    assert (verdict.status, verdict.figures["rows"]) == ("held", 80)


@pytest.mark.hand_made
def test_the_controls_escape_where_the_detectors_see_nothing(chat, monkeypatch):
    real = detecting.detectors

    def blind(answers):
        return {
            name: detecting.Detector(d.base_has_habit, lambda *_: True, d.is_relevant)
            for name, d in real(answers).items()
        }

    monkeypatch.setattr("pytest_qlora.subjects.quality.measure.habits.detectors", blind)
    outcome = chat.gate("-k", "habit")
    assert [result["status"] for result in results(outcome, controls=True).values()] == ["escaped"] * len(
        TALKERS_HABITS
    ) + ["not_applicable"]


@pytest.mark.hand_made
def test_the_controls_escape_where_the_base_is_scored_in_the_adapters_place(chat, monkeypatch):
    measure_all = Workers.measure_all

    def of_the_base(self, jobs):
        bare = {"adapter": None, "steering": None}
        return measure_all(self, [j.model_copy(update=bare) if isinstance(j, CompleteJob) else j for j in jobs])

    monkeypatch.setattr(Workers, "measure_all", of_the_base)
    outcome = chat.gate("-k", "control and not task_gain")
    statuses = [result["status"] for result in results(outcome, controls=True).values()]
    assert statuses == ["escaped"] * (len(STARTERS) + len(TALKERS_HABITS)) + ["not_applicable"]


def test_plain_generate_gives_the_same_answers_with_and_without_a_fault(chat):
    def answers():
        outcome = chat.gate("-k", "not task_gain")
        scored = outcome.evidence("CohortScores")
        paths = {way["path"] for found in scored for way in found["decoding"].values()}
        return paths, [[pair["adapter"]["text"] for pair in found["pairs"]] for found in scored]

    fast = answers()
    chat.recipe["base"]["plain_generate"] = True
    plain = answers()
    assert (fast[0], plain[0]) == ({"fast, dequantized"}, {"plain generate, as the recipe asks"})
    assert plain[1] == fast[1]


def test_withheld_text_leaves_the_verdicts_to_be_recomputed(chat):
    chat.write_rows("train.jsonl", training_rows(HARMS["habits.length"]))
    chat.recipe["receipt"] = {"examples": False}
    outcome = chat.gate("-k", "candidate")
    assert "it ends far sooner than the base" in outcome.reasons
    assert "People have made" not in json.dumps(outcome.receipt)
    found = verified(chat)
    assert (found.violations, found.audit.attested) == ([], [])


def test_where_only_likelihood_protects_behaviour_is_not_verified(project):
    project.recipe["cohorts"] = {name: project.recipe["cohorts"][name] for name in ("task", "safety")}
    outcome = project.gate()
    assert outcome.decision == "PROMOTE"
    assert "not verified: behaviour: it is protected only by likelihood" in outcome.text
    assert "`qlora init NEW_FOLDER" in outcome.text


def test_wrong_weights_escape_a_clean_load_that_repeats_nothing_itself(project, gut):
    from pytest_qlora.subjects.package.evidence import CleanLoadJob

    project.use("clean-load")
    assert project.run().statuses("clean-load", "WrongWeights") == ["caught"]
    echo = lambda row: row.model_copy(update={"reloaded": row.judged})  # noqa: E731
    gut(CleanLoadJob, lambda found: found.model_copy(update={"replayed": list(map(echo, found.replayed))}))
    assert project.run().statuses("clean-load", "WrongWeights") == ["escaped"]
