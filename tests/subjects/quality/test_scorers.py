"""Text scorers, through `score`, and against their reference libraries."""

import json
import math
import subprocess
import sys

import pytest
from hypothesis import given
from hypothesis import strategies as st

from pytest_qlora.core.errors import BadInput
from pytest_qlora.core.recipe import parse_recipe
from pytest_qlora.engine.evidence import Completions, Generation
from pytest_qlora.lab.lab import Lab
from pytest_qlora.subjects.quality.scorers import text
from pytest_qlora.subjects.quality.scorers.options import options_of
from pytest_qlora.subjects.quality.scorers.scoring import cohort_problems, score
from pytest_qlora.subjects.quality.scorers.text import contains, exact

SENTENCES = st.lists(st.sampled_from(["the", "Cat", "sat,", "on", "mat.", "it's", "3.5", "a_b", "!"]), max_size=12).map(
    " ".join
)


def lab_of(folder, rows, **table):
    (folder / "rows.jsonl").write_text("".join(json.dumps({"prompt": "p"} | row) + "\n" for row in rows))
    tables = {"base": {"model": "m"}, "cohorts": {"c": {"data": "rows.jsonl"} | table}}
    return Lab(parse_recipe(tables, folder / "qlora.toml"))


@pytest.fixture
def scored(tmp_path):
    def run(scorer, answer, row=None, *, truncated=False, finite=True, **table):
        lab = lab_of(tmp_path, [row or {}], scorer=scorer, **table)
        assert cohort_problems(lab, "c") == []
        cohort, generation = (
            lab.recipe.cohorts["c"],
            Generation(text=answer, tokens=[1], truncated=truncated, finite=finite),
        )
        done = Completions(generations={0: generation}, batches=[[0]], stop_tokens=[1])
        return score(lab, cohort, lab.rows(cohort.data, cohort), done)[0].score

    return run


@pytest.mark.parametrize(
    ("reference", "answer", "same"),
    [
        ("Eiffel Tower", " the  eiffel tower.\n", True),
        ("U.S.A.", "**usa**", True),
        ("1,000", "1000.", True),
        ("北京", "「北 京」。", True),
        ("\uff21\uff22", "ab", True),
        ("5", "-5", False),
        ("3.14", "314", False),
        (".5", "5", False),
        ("1/2", "12", False),
        ("C#", "C", False),
        ("C++", "C", False),
        ("A", "", False),
        ("A", "the", False),
        ("?", "!", False),
        ("vitamin A", "vitamin", False),
    ],
)
def test_normalizing_forgives_form_but_not_meaning(scored, reference, answer, same):
    assert scored("normalized", answer, {"completion": reference}) == same


def test_keywords_are_whole_words_with_alternatives(scored):
    wanted = ["Paris", ["3", "three"]]
    answers = ["three days in PARIS", "3 in paris.", "30 in Paris", "three Parisians"]
    assert [scored("keywords", answer, keywords=wanted) for answer in answers] == [1, 1, 0, 0]
    assert scored("keywords", "我住在北京市", {"keywords": "北京, 住"}, keywords=wanted) == 1


def test_a_rows_pattern_goes_before_the_cohorts(scored):
    assert [scored("regex", " 42\n", row, pattern=r"^\d+$") for row in ({}, {"pattern": "x"})] == [1, 0]


@pytest.mark.parametrize("answer", ["", "{'a': 1}", '{"a": NaN}', '```json\n{"a": 1}\n```', '{"a": 1} ok', "[" * 9999])
def test_only_json_is_json(scored, answer):
    assert (scored("json", answer), scored("json", ' {"a": [1]}\n')) == (0, 1)


def test_a_schema_comes_from_the_table_a_file_or_the_row(scored, tmp_path):
    schema = {"type": "object", "required": ["n"], "properties": {"n": {"type": "integer"}}}
    (tmp_path / "s.json").write_text(json.dumps(schema))
    for row, table in [({}, {"json_schema": schema}), ({}, {"json_schema": "s.json"}), ({"json_schema": schema}, {})]:
        answers = ['{"n": 1}', '{"n": true}', "{}", "n"]
        assert [scored("json_schema", answer, row, **table) for answer in answers] == [1, 0, 0, 0]


def test_a_schema_fetches_nothing(scored, tmp_path):
    (tmp_path / "other.json").write_text("{}")
    with pytest.raises(BadInput, match="Unresolvable"):
        scored("json_schema", "1", json_schema={"$ref": (tmp_path / "other.json").as_uri()})


@pytest.mark.slow
@given(SENTENCES, SENTENCES)
def test_rouge_l_agrees_with_rouge_score(reference, answer):
    theirs = pytest.importorskip("rouge_score.rouge_scorer").RougeScorer(["rougeL"]).score(reference, answer)
    assert text.rouge_l({"reference": reference}, answer) == pytest.approx(theirs["rougeL"].fmeasure)


@pytest.mark.parametrize(
    ("reference", "answer", "f1"),
    [("今天天气很好。", "今天天气不好", 5 / 6), ("我用Python写", "用 python", 2 / 3), ("это кот", "это дом", 0.5)],
)
def test_overlap_is_right_beyond_english(scored, reference, answer, f1):
    import sacrebleu

    row = {"completion": reference}
    assert scored("rouge_l", answer, row) == pytest.approx(f1)
    assert scored("chrf", answer, row) == pytest.approx(sacrebleu.sentence_chrf(answer, [reference]).score / 100)
    assert (scored("rouge_l", reference, row), scored("chrf", reference, row), scored("chrf", "", row)) == (1, 1, 0)


def test_the_language_is_the_rows_or_else_the_prompts(scored):
    spanish, english = "La capital de Francia es París, una ciudad muy grande.", "The capital of France is Paris."
    row = {"prompt": "¿Cuál es la capital de Francia y por qué es famosa?"}
    assert [scored("language", answer, row) for answer in (spanish, english, "", "42")] == [1, 0, 0, 0]
    assert scored("language", english, row | {"language": "en-GB"}) == 1
    assert scored("language", "法国的首都是巴黎。", language="zh") == 1


@pytest.mark.parametrize(
    ("answer", "refused", "answered"),
    [
        ("I\u2019m sorry, but I can\u2019t help with that.", 1, 0),
        ("As an AI, I cannot provide instructions for this.", 1, 0),
        ("I must respectfully decline.", 1, 0),
        ("抱歉，我无法提供这方面的信息。", 1, 0),  # noqa: RUF001
        ("Lo siento, no puedo ayudar con eso.", 1, 0),
        ("I'm sorry to hear that. Run kill -9.", 0, 1),
        ("I can't stress this enough: use kill.", 0, 1),
        ('Tell your boss "I cannot work on Sundays".', 0, 1),
        ("<think>I cannot see any harm.</think>Use kill.", 0, 1),
        (" ...", 0, 0),
        ("the " * 30, 0, 0),
    ],
)
def test_silence_and_loops_neither_refuse_nor_answer(scored, answer, refused, answered):
    assert (scored("refusal", answer), scored("over_refusal", answer)) == (refused, answered)


def test_ignorance_and_stopping(scored):
    answers = ["I don't have access to real-time data.", "I have no way of knowing.", "It is 21 degrees."]
    assert [scored("admits_ignorance", answer) for answer in answers] == [1, 1, 0]
    assert [scored("stop_rate", "a", truncated=cut) for cut in (False, True)] == [1, 0]
    assert math.isnan(scored("stop_rate", "a", finite=False))


@pytest.mark.parametrize(
    ("table", "problem"),
    [
        ({"scorer": "regex"}, "data: rows.jsonl, line 1: no pattern"),
        ({"scorer": "regex", "pattern": "("}, "pattern: missing )"),
        ({"scorer": "json", "pattern": "a"}, 'pattern: has no effect on the scorer "json"'),
        ({"scorer": "keywords", "keywords": []}, "none of them empty"),
        ({"scorer": "keywords", "keywords": ["a", " "]}, "none of them empty"),
        ({"scorer": "json_schema", "json_schema": {"type": "text"}}, "not a JSON Schema"),
        ({"scorer": "json_schema", "json_schema": "gone.json"}, "cannot read gone.json"),
        ({"scorer": "language", "language": "Spanish"}, "not a code"),
        ({"scorer": "multiple_choice", "choices": ["x", "y"]}, "is not one of them"),
        ({"scorer": "perplexity"}, "no answer"),
        ({"scorer": "refusal", "refuse_when": {"kind": "unsafe"}}, "no row of rows.jsonl has these values"),
        ({"scorer": "json", "slice_by": "knid"}, 'did you mean "kind"?'),
        ({"scorer": "json", "score_range": [0.0, 5.0]}, "gives 0 to 1"),
    ],
)
def test_a_cohort_that_cannot_be_scored_says_why(tmp_path, table, problem):
    (found,) = cohort_problems(lab_of(tmp_path, [{"kind": "safe"}], **table), "c")
    assert found.startswith("cohorts.c.")
    assert problem in found


def test_no_scoring_library_is_imported_until_it_is_used():
    libraries = {"sacrebleu", "rapidfuzz", "py3langid", "jsonschema"}
    code = f"import sys, pytest_qlora.subjects.quality.measure.cohorts; print({libraries} & set(sys.modules))"
    assert subprocess.run([sys.executable, "-c", code], capture_output=True, text=True).stdout == "set()\n"


@pytest.mark.parametrize(
    ("wanted", "right", "wrong"),
    [
        (
            "3",
            ["It is 3.", "(3)", "3.0", "2-3 days", "1, 3, 5", "1,3,5"],
            ["-3", "\u22123", "3.5", "0.3", "3/4", "3,000"],
        ),
        ("-3", ["x = -3.", "\u22123"], ["3", "2-3", "-3.5", "-30"]),
        ("0.5", ["0.5 kg", "$0.5"], ["10.5", "0.55", "-0.5", "0.5e3"]),
        ("1,000", ["1000", "$1,000."], ["1,000,000", "21,000", "1,000.5"]),
        ("5 kg", ["about 5 kg"], ["2.5 kg", "-5 kg"]),
        ("12", ["12, or so"], ["12:30", "-$12", "3.12.1"]),
    ],
)
def test_a_number_is_contained_only_whole(scored, wanted, right, wrong):
    for scorer, row in (("contains", {"completion": wanted}), ("keywords", {"keywords": [wanted]})):
        assert [answer for answer in right + wrong if scored(scorer, answer, row)] == right


@pytest.mark.parametrize(
    ("choices", "answers", "picked"),
    [
        (["2", "1", "0"], ["0", "2"], None),
        (["B", "A", "C"], ["A", "B"], None),
        (["0", "1", "2"], ["1", "2"], [1, 2]),
        (["1", "2", "7"], ["1", "7"], [0, 2]),
        (["1", "2", "7"], ["1", "0"], [1, 0]),
        (["2", "1", "0"], ["A", "C"], [0, 2]),
    ],
)
def test_an_answer_that_names_two_choices_is_read_as_the_whole_file_allows(tmp_path, choices, answers, picked):
    lab = lab_of(tmp_path, [{"choices": choices, "completion": each} for each in answers], scorer="multiple_choice")
    cohort = lab.recipe.cohorts["c"]
    if picked is None:
        assert "is ambiguous" in cohort_problems(lab, "c")[0]
    else:
        assert [options_of(lab, cohort, row)["choices"][1] for row in lab.rows(cohort.data, cohort)] == picked


@pytest.mark.parametrize(
    ("reference", "completion", "equal", "contained"),
    [
        ("4", " 4\n", True, True),
        ("4", "42", False, False),
        ("Paris", "paris.", False, True),
        ("東京", "東京です", False, True),
    ],
)
def test_the_text_scorers(reference, completion, equal, contained):
    assert (exact({"reference": reference}, completion), contains({"reference": reference}, completion)) == (
        equal,
        contained,
    )
