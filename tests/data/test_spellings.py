"""The same rows, in every format and spelling, give the same training text or a refusal that names the file."""

import bz2
import csv
import gzip
import io
import json
import lzma
from pathlib import Path

import openpyxl
import pyarrow
import pyarrow.parquet
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from pytest_qlora.core.errors import BadInput
from pytest_qlora.core.recipe import CohortTable
from pytest_qlora.core.recipe.sources import RowSource
from pytest_qlora.data.encoding import encode_row
from pytest_qlora.data.reader import Reader, read_rows
from pytest_qlora.subjects.quality.measure.samples import Sample, groups_of
from tests.subjects.dataset.test_audit import tokenizer_with as tokenizer_with

PIECES = ["a", "b c", " ", ",", ";", "\t", "|", '"', "'", "\n", "\\", "{", "[", "é", "你", "😀", "007", "3.0", "null"]
TEXT = st.lists(st.sampled_from(PIECES), max_size=6).map(lambda pieces: f"x{''.join(pieces)}y")
QUOTES = st.sampled_from(["", '"'])
TEXTS = st.tuples(QUOTES, TEXT, QUOTES).map("".join)
ROWS = st.lists(st.tuples(TEXTS, TEXTS), min_size=1, max_size=5)


def turns(role, content, *names):
    return lambda *texts: [{role: name, content: text} for name, text in zip(names, texts, strict=True)]


def parts(key):
    return lambda q, a: turns("role", "content", "user", "assistant")(*([{"type": "text", key: t}] for t in (q, a)))


LAYOUTS = {
    "pair": lambda q, a: {"prompt": q, "completion": a},
    "question": lambda q, a: {"question": q, "answer": a},
    "alpaca": lambda q, a: {"instruction": q, "input": "", "output": a},
    "openai": lambda q, a: {"messages": turns("role", "content", "user", "assistant")(q, a)},
    "sharegpt": lambda q, a: {"conversations": turns("from", "value", "human", "gpt")(q, a)},
    "parts": lambda q, a: {"messages": parts("text")(q, a)},
    "llama-factory": lambda q, a: {"messages": parts("value")(q, a)},
}
SPELLINGS = [str, str.upper, str.title, lambda name: f"{name}\u00a0", lambda name: f"\u200b{name}"]


def cells(records):
    return [list(records[0]), *([v if isinstance(v, str) else json.dumps(v) for v in r.values()] for r in records)]


def table(separator, above="", **dialect):
    def write(records):
        csv.writer(out := io.StringIO(), delimiter=separator, **dialect).writerows(cells(records))
        return above + out.getvalue()

    return write


def workbook(records, *titles):
    book = openpyxl.Workbook()
    for sheet in (book.active, *map(book.create_sheet, titles)):
        for row in (["Table 1"], [], *cells(records)):
            sheet.append(row)
    book.save(out := io.BytesIO())
    return out.getvalue()


def parquet(records, schema=None):
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(records, schema), out := io.BytesIO())
    return out.getvalue()


TEXT_FILES = {
    "jsonl": lambda records: "".join(json.dumps(record, ensure_ascii=False) + "\r\n" for record in records),
    "json": lambda records: json.dumps(records, indent=2),
    "wrapped": lambda records: json.dumps({"data": records}),
    "splits": lambda records: json.dumps({"version": 1, "val": records[:1], "test": records}),
    "csv": table(","),
    "quoted": table(";", "sep=;\n", quoting=csv.QUOTE_ALL),
    "titled": table("|", "My rows\n\n"),
    "tsv": table("\t"),
}
PACKINGS = [bytes, gzip.compress, bz2.compress, lzma.compress]


def read(content, part="", **source):
    Path("rows").write_bytes(content.encode() if isinstance(content, str) else content)
    return read_rows(f"rows{part}", Path(), RowSource(**source))


def texts(rows):
    return [tuple(turn["content"] for turn in row.messages) for row in rows]


@pytest.fixture(autouse=True)
def _in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


often = settings(max_examples=150, suppress_health_check=[HealthCheck.function_scoped_fixture])


@often
@given(
    ROWS,
    st.sampled_from(list(LAYOUTS)),
    st.sampled_from(SPELLINGS),
    st.sampled_from([*TEXT_FILES, "xlsx", "parquet"]),
    st.sampled_from(["utf-8", "utf-8-sig", "utf-16"]),
    st.sampled_from(PACKINGS),
)
def test_every_format_and_spelling_trains_alike(tokenizer_with, rows, layout, spell, kind, encoding, pack):
    records = [{spell(key): value for key, value in LAYOUTS[layout](*row).items()} for row in rows]
    binary = {"xlsx": workbook, "parquet": parquet}.get(kind)
    content = binary(records) if binary else pack(TEXT_FILES[kind](records).encode(encoding))
    tokenizer, clean = tokenizer_with("qwen2_5"), read(TEXT_FILES["jsonl"]([LAYOUTS["openai"](*row) for row in rows]))
    try:
        found = read(content, ":test" * (kind == "splits"))
    except BadInput as error:
        refusal = str(error)
    else:
        assert [encode_row(row, tokenizer) for row in found] == [encode_row(row, tokenizer) for row in clean]
        return
    assert (kind, "would join rows" in refusal) == ("tsv", True)


@often
@given(st.lists(st.tuples(TEXTS, TEXTS).filter(lambda row: not {"\t", "\n"} & set("".join(row))), min_size=1))
def test_a_tsv_without_quoting_never_loses_a_row(rows):
    try:
        found = read("prompt\tcompletion\n" + "".join(f"{q}\t{a}\n" for q, a in rows))
    except BadInput as error:
        found = str(error)
    assert len(found) == len(rows) if isinstance(found, list) else found.startswith("rows, line")


@pytest.mark.parametrize("separator", ["\t", ","])
def test_a_stray_quote_does_not_join_rows(separator):
    lines = ["prompt,completion", "hello,a", '"late again,a', "thanks,b", 'my screen is 27",b']
    with pytest.raises(BadInput, match="line 3: a quote opens here and closes on line 5"):
        read("\n".join(lines).replace(",", separator))
    assert len(read('prompt,completion\nhello,a\n"Dear team,\nit broke, again",a\n'.replace(",a", ",b"))) == 2


@often
@given(ROWS, st.sets(st.sampled_from(["System", "tools", "Prompt", "image", "history", "messages ", "note"])))
def test_a_split_reads_back_as_its_source_and_keeps_every_column(qlora, rows, others):
    extra = dict.fromkeys(sorted(others), "a.png")
    records = [{"Text": f"{7 ** (90 + at)} {q[:8]}", "label": a} | extra for at, (q, a) in enumerate(rows * 3)]
    source = read(TEXT_FILES["jsonl"](records), columns={"prompt": "text", "completion": "label"})
    out = Path(f"out{len(list(Path().iterdir()))}")
    assert qlora("split", "rows", "--out", out, "--column", "prompt=text", "--column", "completion=label").code == 0
    again = [row for file in out.iterdir() for row in read_rows(str(file), Path(), RowSource())]
    assert sorted(texts(again)) == sorted(texts(source))
    assert {(row.tools, list(row.columns.values()).count("a.png")) for row in again} == {(None, len(others))}


def test_split_counts_every_masked_row_and_says_whether_it_stratified(qlora):
    answers = [json.dumps({"intent": f"kind {n % 3}", "urgent": False, "team": "front desk"}) for n in range(27)]
    records = [{"prompt": f"{7**n}x", "completion": a, "Email": f"u{n}@example.org"} for n, a in enumerate(answers)]
    read(TEXT_FILES["csv"](records))
    found = qlora("split", "rows", "--out", "a", "--mask", "--json").json
    assert (found["masked_rows"], found["strata"]) == (27, 3)
    assert "not stratified" in qlora("split", "rows", "--out", "b", "--column", "prompt=email").text


@pytest.mark.parametrize(
    ("head", "unread"),
    [
        ("instruction,input,output", []),
        ("prompt,input,output", ["input"]),
        ("Prompt,Context,answer", ["Context"]),
        ("instruction,question,answer", ["question"]),
        ("prompt,reasoning,completion", ["reasoning"]),
        ("prompt,id,completion", []),
    ],
)
def test_a_column_that_looks_like_part_of_the_row_is_read_or_named(head, unread):
    Path("rows").write_text(f"{head}\nTranslate,Guten Tag,Hello\n")
    assert len(list(reader := Reader("rows", Path(), RowSource()))) == 1
    assert reader.unread_columns == unread


@pytest.mark.parametrize("spell", SPELLINGS)
def test_groups_ignore_the_spelling_of_names_values_and_questions(spell):
    rows = [("a", "Ann"), ("b", " ann"), ("c", 1), ("d", "1.0"), ("Why?", "x"), (" WHY? ", "y"), ("e", "y"), ("f", "")]
    found = read(TEXT_FILES["jsonl"]([{"prompt": q, spell("group"): group} for q, group in rows]))
    groups = groups_of(Sample("c", CohortTable(data="rows"), found))
    assert groups == ["group ann"] * 2 + ["group 1"] * 2 + ["group x"] * 3 + [None]


def test_splits_and_sheets_are_chosen_by_name():
    content = json.dumps({name: [[f"{name} question", "balance"]] for name in ("train", "val")})
    with pytest.raises(BadInput, match=r"are splits, choose one, as in rows:train"):
        read(content)
    assert texts(read(content, ":val")) == [("val question", "balance")]
    with pytest.raises(BadInput, match='"test" is asked for, and the file has "train", "val"'):
        read(content, ":test")
    book = workbook([{"prompt": "a", "completion": "b"}], "Other")
    with pytest.raises(BadInput, match=r"the sheets .* hold rows; choose one"):
        read(book)
    assert texts(read(book, ":Other")) == [("a", "b")]
    assert texts(read('["a", "b"]\n["c", 1]\n')) == [("a", "b"), ("c", "1")]


@pytest.mark.parametrize(("labels", "expected"), [([3.0, 0.0], ["3", "0"]), ([3.0, 0.1], ["3.0", "0.1"])])
def test_parquet_numbers_are_read_as_they_were_typed(labels, expected):
    schema = pyarrow.schema({"prompt": pyarrow.string(), "completion": pyarrow.float32()})
    rows = read(parquet([{"prompt": "a", "completion": label} for label in labels], schema))
    assert [row.reference for row in rows] == expected
