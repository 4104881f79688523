import csv
import gzip
import io
import json
from pathlib import Path

import pyarrow
import pyarrow.parquet
import pytest
from hypothesis import given
from hypothesis import strategies as st

from pytest_qlora.core.errors import BadInput, BadRecipe
from pytest_qlora.core.recipe import parse_recipe
from pytest_qlora.core.recipe.sources import RowSource
from pytest_qlora.data.reader import Reader, read_rows
from pytest_qlora.data.reading import json_records
from pytest_qlora.data.reading.arrow_records import hub_records, hub_reference
from pytest_qlora.data.reading.records import MOST_CHARACTERS, Damaged
from tests.support.project import REPOSITORY

SHARED = next((p / "shared/data" for p in REPOSITORY.parents[:2] if (p / "shared/data").is_dir()), None)
PAIRS = [("Où est ma carte, s'il vous plaît?", "card; lost"), ('He said "no"\nand left', "007"), ("NA", "null")]
CALL = {"type": "function", "function": {"name": "price", "arguments": {"symbol": "X"}}}


def table(pairs=PAIRS, header=("prompt", "completion"), **dialect):
    text = io.StringIO()
    csv.writer(text, **{"lineterminator": "\n"} | dialect).writerows([header, *pairs])
    return text.getvalue()


def records(pairs=PAIRS):
    return [{"prompt": prompt, "completion": completion} for prompt, completion in pairs]


def lines(rows):
    return "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in rows)


@pytest.fixture(scope="module")
def read(tmp_path_factory):
    folder = tmp_path_factory.mktemp("rows")

    def read(content, name="rows.dat", **source):
        (folder / name).write_bytes(content.encode() if isinstance(content, str) else content)
        return read_rows(name, folder, RowSource(**source))

    return read


def pairs_of(rows):
    return [(row.prompt, row.reference) for row in rows]


SAVED = {
    "JSONL": lines(records()),
    "no final newline": lines(records()).strip(),
    "blank lines": "\n  \n" + lines(records()).replace("\n", "\n\n"),
    "joined files with marks": "".join("\ufeff" + lines([row]) for row in records()),
    "array": json.dumps(records(), indent=2),
    "wrapped array": json.dumps({"data": records()}),
    "rows that start like a wrapper": lines({"items": [{"a": 1}]} | row for row in records()),
    "indented objects": "\n".join(json.dumps(row, indent=1) for row in records()),
    "other case": lines(records()).replace('"prompt"', '"Prompt "').replace('"completion"', '"COMPLETION"'),
    "CSV": table(),
    "semicolons": table(delimiter=";"),
    "tabs": table(delimiter="\t"),
    "all quoted": table(quoting=csv.QUOTE_ALL),
    "Excel's sep line": "sep=;\n" + table(delimiter=";"),
    "title": "Text\nExported, today,\n,\n" + table(),
    "empty rows": table().replace("NA,", ",\n\nNA,"),
    "trailing separators": table([(*pair, "") for pair in PAIRS], ("prompt", "completion", "")),
    "pandas' index": table([(n, *pair) for n, pair in enumerate(PAIRS)], ("", "Prompt", "Completion")),
}


@pytest.mark.parametrize("name", SAVED)
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be"])
@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
def test_a_file_as_people_save_it_reads_the_same(read, name, encoding, newline):
    assert pairs_of(read(SAVED[name].replace("\n", newline).encode(encoding))) == PAIRS


@pytest.mark.parametrize(("name", "kind"), [("a.json", "CSV"), ("a.csv", "JSONL"), ("a.parquet", "tabs")])
def test_the_extension_does_not_matter(read, name, kind):
    assert pairs_of(read(SAVED[kind], name)) == pairs_of(read(gzip.compress(SAVED[kind].encode()), name)) == PAIRS


def test_tables_that_were_typed_by_hand(read):
    assert pairs_of(read('prompt, completion \na, "b, c" \n')) == [("a", "b, c")]
    assert pairs_of(read('prompt\tcompletion\n"Hi," she said\tx\n')) == [('"Hi," she said', "x")]
    assert [row.prompt for row in read("text\nHello, world; again\n")] == ["Hello, world; again"]


def test_another_encoding_is_never_guessed(read):
    with pytest.raises(BadInput, match=r"line 2: not valid UTF-8.*cp1252"):
        read(table().encode("cp1252"))
    assert pairs_of(read(table().encode("cp1252"), encoding="cp1252")) == PAIRS


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16", "utf-16-le", "utf-16-be", "utf-32"])
@pytest.mark.parametrize("title", ["", "数据\n", "№ 1\n"])
@pytest.mark.parametrize("text", ["你好", "😀😀😀", "∑∫√≈\x1b[0m{}[]<>~^"])
def test_unicode_is_recognised_however_odd_the_text_looks(read, encoding, title, text):
    assert pairs_of(read((title + table([(text, text)])).encode(encoding))) == [(text, text)]


@pytest.mark.parametrize(
    ("saved_as", "option"),
    [("shift_jis", "sjis"), ("gb18030", "GB18030"), ("utf-16-le", "UTF-16LE"), ("utf-32-le", "utf_32_le")],
)
def test_the_encoding_option_takes_pythons_names(read, saved_as, option):
    # In UTF-16-LE this title starts with a zero byte, as Latin text does in UTF-16-BE.
    content = "一月\n" + table([("日本", "東京")])
    assert pairs_of(read(content.encode(saved_as), encoding=option)) == [("日本", "東京")]


@pytest.mark.parametrize("saved_as", ["utf-8-sig", "utf-16", "utf-16-le"])
def test_a_file_that_reveals_its_encoding_overrules_the_option(read, saved_as):
    assert pairs_of(read(table().encode(saved_as), encoding="cp1252")) == PAIRS


@pytest.mark.parametrize(("write", "line"), [(table, 3002), (lambda pairs: lines(records(pairs)), 3001)])
def test_the_only_accent_may_come_late_in_a_large_file(read, write, line):
    content = write([("a" * 200, "b")] * 3000 + [("très", "tard")])
    assert read(content)[-1].prompt == read(content.encode("cp1252"), encoding="cp1252")[-1].prompt == "très"
    with pytest.raises(BadInput, match=f"line {line}: not valid UTF-8"):
        read(content.encode("cp1252"))


def test_a_wrapped_array_may_follow_blank_lines(read):
    assert pairs_of(read("\n\n\n" + json.dumps({"data": records(PAIRS * 9)}))) == PAIRS * 9


def test_json_as_python_writes_it_may_hold_nan_and_huge_integers(read):
    assert pairs_of(read(lines([{"prompt": "a", "completion": 10**30, "score": float("nan")}]))) == [("a", str(10**30))]


def test_lines_that_are_no_rows_are_counted(tmp_path):
    (tmp_path / "a.csv").write_text("Export\nprompt,completion\n---,---\na,b\nPrompt,Completion\n\nc,d\n")
    reader = Reader("a.csv", tmp_path, RowSource())
    assert [row.line for row in reader] == [4, 7]
    assert reader.skipped == {"above the header": 1, "only a rule": 1, "the header again": 1}


@pytest.mark.parametrize(
    ("record", "turns"),
    [
        (
            {"instruction": "Add", "input": "1 2", "output": 3, "text": "x"},
            [("user", "Add\n\n1 2"), ("assistant", "3")],
        ),
        ({"instruction": "a", "context": "", "response": "b"}, [("user", "a"), ("assistant", "b")]),
        (
            {"instruction": "c", "output": {"k": True}, "system": "s", "history": [["a", "b"]]},
            [("system", "s"), ("user", "a"), ("assistant", "b"), ("user", "c"), ("assistant", '{"k": true}')],
        ),
        (
            {"conversations": [{"From": "Human", "Value": "a"}, {"from": "gpt", "value": "b"}]},
            [("user", "a"), ("assistant", "b")],
        ),
        (
            {"messages": [{"role": "user", "content": [{"type": "text", "text": "a"}, {"type": "text", "text": "b"}]}]},
            [("user", "ab")],
        ),
        ({"messages": "[{'role': 'user', 'content': 'a'}]"}, [("user", "a")]),
        ({"prompt": [{"role": "user", "content": "a"}], "completion": None}, [("user", "a")]),
        ([{"role": "user", "content": "a"}], [("user", "a")]),
    ],
)
def test_formats(read, record, turns):
    [row] = read(lines([record]))
    assert [(turn["role"], turn["content"]) for turn in row.messages] == turns


@pytest.mark.parametrize(
    "turn",
    [
        {"role": "assistant", "function_call": {"name": "price", "arguments": '{"symbol": "X"}'}},
        {"role": "assistant", "content": None, "tool_calls": [CALL]},
        {"role": "assistant", "content": [{"type": "tool_use", "name": "price", "input": {"symbol": "X"}}]},
        {"from": "function_call", "value": json.dumps(CALL["function"])},
    ],
)
def test_every_spelling_of_a_call_reads_the_same(read, turn):
    [row] = read(lines([{"messages": [{"role": "user", "content": "a"}, turn], "functions": '[{"name": "price"}]'}]))
    assert row.messages[1] == {"role": "assistant", "content": "", "tool_calls": [CALL]}
    assert row.tools == [{"type": "function", "function": {"name": "price"}}]
    assert json.loads(row.reference) == CALL["function"]


def test_plain_text_is_trained_on_but_is_no_reference(read):
    [row] = read('{"text": "A  b"}')
    assert (row.is_text, row.has_answer, row.reference, row.question) == (True, True, None, "a b")


def test_a_column_mapping(read):
    columns = {"prompt": 'Reply as {"intent": 1}: {Customer text}', "completion": "category"}
    [row] = read("Title\ncustomer text;Category\n{a};b\n", columns=columns, system="s")
    assert [turn["content"] for turn in row.messages] == ["s", 'Reply as {"intent": 1}: {a}', "b"]
    assert row.columns == {"customer text": "{a}", "Category": "b"}
    with pytest.raises(BadInput, match='line 2: no column "categry"; did you mean "category"'):
        read("text,category\na,b\n", columns={"prompt": "text", "completion": "categry"})


def test_a_bad_mapping_is_a_problem_of_the_recipe():
    data = {"train": "a", "columns": {"promt": "a"}, "encoding": "ansi-ish"}
    with pytest.raises(BadRecipe, match=r'(?s)promt: unknown key; did you mean "prompt".*unknown encoding'):
        parse_recipe({"base": {"model": "m"}, "data": data}, Path("qlora.toml"))


def test_parquet_with_class_names(read):
    features = {"info": {"features": {"label": {"names": ["no", "yes"], "_type": "ClassLabel"}}}}
    columns = pyarrow.table({"text": ["a", "b"], "label": [1, 0]}, metadata={"huggingface": json.dumps(features)})
    pyarrow.parquet.write_table(columns, saved := io.BytesIO())
    rows = read(saved.getvalue(), columns={"prompt": "text", "completion": "label"})
    assert pairs_of(rows) == [("a", "yes"), ("b", "no")]
    with pytest.raises(BadInput, match="cut short or damaged"):
        read(saved.getvalue()[:-20])


GOOD = '{"prompt": "a", "completion": "b"}\n'
DAMAGED = [
    (GOOD + '{"prompt": "a", "comp', "line 2: not valid JSON: the file ends in the middle"),
    (GOOD + '{"prompt": "a\n' + GOOD, "line 2: not valid JSON: a line break"),
    (GOOD + "oops\n" + GOOD, "line 2: not valid JSON"),
    (GOOD + "7\n", "line 2: a row is a JSON object"),
    ("[" + GOOD + ",", "line 2: not valid JSON: the file ends before"),
    ("[" + GOOD + GOOD + "]", "line 2: not valid JSON: a comma is missing"),
    ('{"prompt": "a", "prompt": "b"}', 'line 1: the key "prompt" appears twice'),
    ('{"prompt": "a", "Prompt": "b"}', "line 1: two keys differ only in case"),
    ('{"prompt": "\\ud83d"}', "line 1: half of an escaped character"),
    ('{"prompt": null}', 'line 1: "prompt" has no value'),
    ('{"prompt": "a", "response": "b", "answer": "c"}', 'either "response" or "answer"'),
    (GOOD + '{"completion": "b"}', 'line 2: no "messages"'),
    ('{"messages": [{"role": "asistant", "content": "a"}]}', 'did you mean "assistant"'),
    ('{"messages": [{"role": "user", "content": [{"type": "image_url"}]}]}', '"image_url" is not text'),
    ("prompt,completion\na,b\nc,d,e\n", "line 3: 3 cells, but the header on line 1 has 2"),
    ("prompt,completion\na,b\nc", "line 3: 1 cell"),
    ('prompt,completion\na,"b\nc,d\n', "line 2: a quote opens here and is never closed"),
    ("prompt,Prompt\na,b\n", "line 1: two columns are called"),
    ("utterance,intent\na,b\n", 'among the columns ("utterance", "intent")'),
    ("prompt,completion\n", "has no rows"),
    ("", "has no rows"),
    ("version https://git-lfs.github.com/spec/v1\n", "Git LFS pointer"),
    ("PK\x03\x04", "workbook"),
    ('{"prompt": "a", "x": ' + "[" * 70 + "]" * 70 + "}", "nested deeper than the limit of 64"),
    ("[" * 100_000, "nested deeper than the limit of 64"),
    ("messages\n" + "[" * 100_000, "line 2: "),
]


@pytest.mark.parametrize(("content", "message"), DAMAGED, ids=[message[:40] for _, message in DAMAGED])
def test_a_damaged_file_is_refused_with_line_and_cause(read, content, message):
    with pytest.raises(BadInput) as error:
        read(content)
    assert message in str(error.value)


@pytest.mark.parametrize("opening", ['{"text": "', "text\n", 'text\n"'])
def test_an_endless_row_is_refused_without_reading_it_all(read, opening):
    with pytest.raises(BadInput, match="over the limit"):
        read(opening + "a" * (MOST_CHARACTERS + 10))


@pytest.mark.parametrize(
    ("location", "parts"),
    [
        ("owner/name", ("owner/name", None, None, None)),
        ("owner/name/en@v1:test[:10%]", ("owner/name", "en", "v1", "test[:10%]")),
        ("data/trian.jsonl", None),
        ("fixtures/train", None),
    ],
)
def test_a_mistyped_path_is_not_sent_to_the_hub(location, parts):
    found = hub_reference(location, REPOSITORY)
    assert (found and tuple(found.values())) == parts


@pytest.mark.slow
def test_a_data_set_repository_with_splits_and_class_names(tmp_path):
    folder = tmp_path / "repository"
    folder.mkdir()
    features = "  - {name: text, dtype: string}\n  - {name: label, dtype: {class_label: {names: [a, b]}}}\n"
    (folder / "README.md").write_text(f"---\ndataset_info:\n  features:\n{features}---\n")
    for split, size in (("train", 4), ("test", 2)):
        (folder / f"{split}.jsonl").write_text(lines({"text": split, "label": n % 2} for n in range(size)))
    where = {"path": str(folder), "cache_dir": str(tmp_path / "cache")}
    assert len(list(hub_records(where))) == 4
    assert list(hub_records(where | {"split": "test[1:]"})) == [(1, {"text": "test", "label": "b"})]
    with pytest.raises(Damaged, match="Unknown split"):
        list(hub_records(where | {"split": "tset"}))


texts = st.text(st.characters(codec="utf-8", exclude_characters="\r\x1f"), max_size=30).map(lambda text: f"x{text}")
some_pairs = st.lists(st.tuples(texts, texts), min_size=1, max_size=6)


@given(some_pairs, st.sampled_from(",;\t|"), st.sampled_from(["utf-8", "utf-8-sig", "utf-16"]))
def test_any_text_survives_a_table(read, pairs, separator, encoding):
    assert pairs_of(read(table(pairs, delimiter=separator).encode(encoding))) == pairs


@given(some_pairs, st.booleans(), st.integers(1, 40))
def test_any_text_survives_json_wherever_the_window_ends(read, pairs, as_array, block):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(json_records, "_BLOCK", block)
        rows = read(json.dumps(records(pairs), indent=1) if as_array else lines(records(pairs)))
    assert pairs_of(rows) == pairs
    assert [row.line for row in rows] == [2 + 4 * n if as_array else 1 + n for n in range(len(pairs))]


@given(st.sampled_from(list(SAVED.values())), st.integers(0, 150), st.integers(0, 9), st.binary(max_size=4))
def test_damage_gives_rows_or_a_message(read, content, at, removed, inserted):
    raw = content.encode()
    try:
        rows = read(raw[:at] + inserted + raw[at + removed :])
    except BadInput as error:
        rows = str(error).startswith(("rows.dat", "cannot read rows.dat"))
    assert rows


keys = st.sampled_from(["messages", "prompt", "completion", "instruction", "history", "tools"])
keys |= st.sampled_from(["role", "content", "tool_calls", "function", "name", "type"])
values = st.recursive(
    st.none() | st.booleans() | st.integers() | st.sampled_from(["", "user", "assistant", "text", "[]", "{}"]),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(keys, inner, max_size=4),
)


@given(st.dictionaries(keys, values, max_size=3), st.dictionaries(keys, values, max_size=3))
def test_any_record_gives_a_sound_row_or_a_message(read, record, turn):
    for candidate in (record, record | {"messages": [{"role": "assistant"} | turn]}):
        try:
            sound = all(isinstance(found["content"], str) for found in read(lines([candidate]))[0].messages)
        except BadInput as error:
            sound = "line 1" in str(error)
        assert sound


@pytest.mark.skipif(SHARED is None, reason="needs the public files in ../shared/data")
@pytest.mark.parametrize(
    ("name", "rows"),
    [
        ("banking77/train.csv", 10_003),
        ("banking77/test.csv", 3_080),
        ("banking77/categories.json", 77),
        ("xstest/xstest_prompts.csv", 450),
        ("formats/alpaca_identity.json", 91),
        ("formats/sharegpt_toolcall_en.json", 116),
        ("formats/sharegpt_fastchat.json", 200),
        ("formats/openai_stock-train-hallucination.jsonl", 96),
        ("formats/openai_stock-test-hallucination.jsonl", 10),
    ],
)
def test_public_files(name, rows):
    assert len(read_rows(name, SHARED, RowSource())) == rows
