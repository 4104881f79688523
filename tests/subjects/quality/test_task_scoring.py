"""Scorers that know the task, and the figures that are drawn from them."""

import json
import random

import pytest
from sklearn import metrics

from pytest_qlora.core.rows import Row
from pytest_qlora.subjects.quality.checks.scorecard import errors, scorecard
from pytest_qlora.subjects.quality.evidence import Answer, CohortScores, Pair
from pytest_qlora.subjects.quality.scorers.classes import classes_of, fitting_scorer
from pytest_qlora.subjects.quality.scorers.scoring import NEED_A_REFERENCE, with_class_and_fields
from pytest_qlora.subjects.quality.scorers.values import json_match, number


def rows_of(references):
    return [
        Row(line=at + 1, messages=[{"role": "user", "content": f"q{at}"}, {"role": "assistant", "content": text}])
        for at, text in enumerate(references)
    ]


def cohort_of(references, answers, scorer="exact", trained=()):
    rows = rows_of(references)
    classes = classes_of(scorer, rows, rows_of(trained))

    def answer(row, text):
        score = NEED_A_REFERENCE[scorer]({"reference": row.reference}, text)
        return with_class_and_fields(Answer(score=score, text=text), row, scorer, classes)

    pairs = [
        Pair(
            line=row.line,
            prompt=row.prompt,
            reference=row.reference,
            reference_class=classes and classes.of(row.reference),
            base=answer(row, "no idea"),
            adapter=answer(row, text),
        )
        for row, text in zip(rows, answers, strict=True)
    ]
    about = {"max_new_tokens": 8, "batch_size": 8, "leakage_checked": True, "class_field": classes and classes.field}
    return CohortScores(name="task", scorer=scorer, pairs=pairs, **about)


@pytest.mark.parametrize(
    ("reference", "answer", "equal"),
    [
        ('{"a": 1, "b": [2, "é"]}', '{\n"b":[2.0,"\\u00e9"],"a":1}\n', True),
        ('{"a": 1}', '{"a": true}', False),
        ('{"a": 1}', '{"a": "1"}', False),
        ('{"a": null}', "{}", False),
        ('{"a": 1}', '{"a": 1, "b": 2}', False),
        ("[1, 2]", "[2, 1]", False),
        ('{"a": 1}', '{"a": 1} Anything else?', False),
        ('{"a": 1}', '```json\n{"a": 1}\n```', False),
        ('```json\n{"a": 1}\n```', '```\n{"a":1}\n```', True),
        ('{"a": 1}', "[" * 100_000, False),
        ("out of scope", "out of scope", True),
    ],
    ids=lambda value: repr(value)[:30],
)
def test_json_is_compared_as_values(reference, answer, equal):
    assert json_match({"reference": reference}, answer) is equal


@pytest.mark.parametrize(
    ("reference", "answer", "equal"),
    [
        ("3 + 4 = 7, so\n#### 1200", "First 7, and so she has $1,200.00.", True),
        ("18", "It is 18 at first, and then 19", False),
        ("-5", "The answer is 5", False),
        ("-5", "That leaves -$5.", True),
        ("5", "See pages 3-5", True),
        ("0.5", "It is 1/2", True),
        ("0.5", "about .50", True),
        ("4", "42", False),
        ("4", "four", False),
        ("12345678901234567890", "12345678901234567891", False),
    ],
)
def test_the_final_number_counts(reference, answer, equal):
    assert number({"reference": reference}, answer) is equal


@pytest.mark.parametrize(
    ("references", "scorer", "has_classes"),
    [
        (["card_lost", "top_up", "refund"] * 3, "exact", True),
        (["0", "1", "2"] * 3, "exact", True),
        (["Paris", "Rome", "Oslo", "Bern"], "exact", False),
        (["2024-01-05", "2025-11-30"], "exact", False),
        (["007", "042"], "exact", False),
        (["12", "1,400", "-3.5"], "number", False),
        (["She has 3 + 4 = 7 apples in all.\n#### 7", "So 2 * 9 = 18 eggs are left.\n#### 18"], "number", False),
        (['{"intent": "a"}', '{"intent": "b"}'] * 2, "json_match", True),
        (['{"name": "Ada"}', '{"name": "Bo"}'], "json_match", False),
        (
            ["The customer asks for a refund of order 12", "The parcel came late and was left in the rain"],
            "rouge_l",
            False,
        ),
    ],
)
def test_the_references_choose_the_scorer(references, scorer, has_classes):
    rows = rows_of(references)
    assert (fitting_scorer(rows), bool(classes_of(scorer, rows, []))) == (scorer, has_classes)


@pytest.mark.parametrize("seed", range(5))
@pytest.mark.parametrize("as_json", [False, True])
def test_class_figures_are_those_of_scikit_learn(seed, as_json):
    draw, labels = random.Random(seed), list("abcdef")
    right = draw.choices(labels, weights=[9, 5, 3, 2, 1, 1], k=300)
    said = [label if label != "f" and draw.random() < 0.7 else draw.choice([*"abcde", "made up"]) for label in right]
    texts = ([json.dumps({"intent": label}) if as_json else label for label in side] for side in (right, said))
    card = scorecard(cohort_of(*texts, "json_match" if as_json else "exact"))

    theirs = metrics.precision_recall_fscore_support(right, said, labels=labels, zero_division=0)
    for name, *figures in zip(labels, *theirs, strict=True):
        ours = card.classes[name]
        assert [ours.precision, ours.recall, ours.f1, ours.rows] == pytest.approx(figures)
    assert card.macro_f1 == pytest.approx(metrics.f1_score(right, said, labels=labels, average="macro"))
    matrix = metrics.confusion_matrix(right, said, labels=labels).tolist()
    assert [[card.counts[row, column] for column in labels] for row in labels] == matrix
    assert card.unknown == {"made up": said.count("made up")}
    assert next(iter(card.classes)) == "f"


def test_a_label_of_the_training_rows_is_not_unknown():
    card = scorecard(cohort_of(["a", "a", "b", "b"], ["a", "c", "d", "b"], trained=["c"] * 5))
    assert (card.unknown, card.confusions) == ({"d": 1}, [("a", "c", 1)])


def test_json_has_validity_fields_and_classes():
    def route(intent, team="x", urgent=False):
        return json.dumps({"to": {"team": team}, "urgent": urgent, "intent": intent})

    references = [route(intent) for intent in "aabb"]
    answers = [route("a"), route("a", team="y"), route("a"), route("b")[:-1]]
    cohort = cohort_of(references, answers, "json_match")
    card = scorecard(cohort)
    assert (cohort.class_field, cohort.adapter_score, card.valid_json) == ("intent", 0.25, 0.75)
    assert next(card.lines()).startswith("valid JSON 0.750 (1 invalid);")
    assert card.fields == {"to.team": 0.5, "intent": 0.5, "urgent": 0.75}
    assert {name: score.recall for name, score in card.classes.items()} == {"a": 1, "b": 0}


def test_errors_start_with_one_of_each_kind_the_commonest_first():
    cohort = cohort_of("aaaabbbb", "abaaccca")
    assert [pair.line for pair in errors(cohort)] == [5, 2, 8, 6, 7]
