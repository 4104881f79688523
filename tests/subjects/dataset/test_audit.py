"""The audit, personal data and splitting, on a real tokenizer with real chat templates."""

import random
import string
from importlib.util import find_spec
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from pytest_qlora import checks
from pytest_qlora.core.errors import BadInput
from pytest_qlora.core.rows import Row
from pytest_qlora.data.encoding import IGNORED, BatchEncoder, encode_prompt, encode_row
from pytest_qlora.subjects.dataset.audit import audit
from pytest_qlora.subjects.dataset.evidence import DataFile
from pytest_qlora.subjects.dataset.personal import mask
from pytest_qlora.subjects.dataset.repeats import near_pairs, signatures
from pytest_qlora.subjects.dataset.splitting import Splitter
from tests.support.verdicts import codes, warned

TEMPLATES = Path(find_spec("trl").origin).parent / "chat_templates"
LIMITS = {"truncated": 0.05, "duplicates": 0, "conflicts": 0, "leaked": 0}
MARKERS = ["<|im_start|>", "<|im_end|>", "<think>", "</think>", "<start_of_turn>", "<end_of_turn>", "<|end|>"]


@pytest.fixture(scope="module")
def tokenizer_with():
    from tokenizers import ByteLevelBPETokenizer, Tokenizer
    from transformers import PreTrainedTokenizerFast

    core = ByteLevelBPETokenizer()
    core.train_from_iterator(["user\n\nassistant\n\n a b\n\n", "\n\n"] * 9, special_tokens=MARKERS, show_progress=False)
    tokenizer = PreTrainedTokenizerFast(
        tokenizer_object=Tokenizer.from_str(core.to_str()), bos_token="<|im_start|>", eos_token="<|im_end|>"
    )

    def with_template(name):
        tokenizer.chat_template = name and (TEMPLATES / f"{name}.jinja").read_text()
        return tokenizer

    return with_template


def chat(*texts, line=0, **more):
    roles = ["user", "assistant"] * len(texts)
    return Row(
        messages=[{"role": r, "content": text} for r, text in zip(roles, texts, strict=False)], line=line, **more
    )


def sentence(generator, words=10):
    return " ".join("".join(generator.choices(string.ascii_lowercase, k=5)) for _ in range(words))


def distinct(count):
    generator = random.Random(0)
    return [(sentence(generator), "yes") for _ in range(count)]


@pytest.fixture
def audited(tokenizer_with):
    def run(pairs, max_length=None):
        rows = [chat(*pair, line=line) for line, pair in enumerate(pairs, start=1)]
        tokenizer = tokenizer_with("qwen2_5")
        return audit("train", rows, tokenizer, stops=[1], max_length=max_length, validation={}, cohorts={})

    return run


def supervised_text(row, tokenizer):
    return tokenizer.decode([label for label in encode_row(row, tokenizer)["labels"] if label != IGNORED])


@pytest.mark.parametrize("template", ["smollm2", "qwen2_5", "qwen3", "gemma", "phi3", "llama3_1", None])
def test_every_answer_and_call_is_supervised_and_nothing_else(tokenizer_with, template):
    call = {"type": "function", "function": {"name": "A2", "arguments": {"x": "A3"}}}
    messages = [*chat("Q1", "A1", "Q2").messages, {"role": "assistant", "content": "", "tool_calls": [call]}]
    messages += [{"role": "tool", "content": "Q3"}, {"role": "assistant", "content": "A4"}]
    messages += [*chat("Q4").messages, {"role": "assistant", "content": "Q5", "weight": 0}, *chat("Q6", "A5").messages]
    row = Row(messages=messages, tools=[{"type": "function", "function": {"name": "Q7"}}])
    tokenizer = tokenizer_with(template)
    text, ids = supervised_text(row, tokenizer), encode_row(row, tokenizer)["input_ids"]
    assert all(f"A{number}" in text for number in range(1, 6))
    assert "Q" not in text
    assert "Q7" in tokenizer.decode(ids)
    assert tokenizer.decode(ids).startswith(tokenizer.decode(encode_prompt(row, tokenizer)))


pieces = st.lists(st.sampled_from(["a", " b", "\n", "\n\n", " ", "é", "<|im_end|>", "<think>"]), max_size=4).map(
    "".join
)


@given(st.lists(pieces, min_size=2, max_size=5), st.sampled_from(["smollm2", "qwen3", "gemma", "phi3", None]))
def test_the_audit_counts_the_tokens_that_training_gets(tokenizer_with, texts, template):
    tokenizer, row = tokenizer_with(template), chat(*texts)
    [tokenized] = BatchEncoder(tokenizer)([row])
    assert {"input_ids": tokenized.ids, "labels": tokenized.labels} == encode_row(row, tokenizer)


def test_a_row_that_the_template_refuses_is_named(tokenizer_with):
    row = Row(messages=[{"role": "system", "content": "s"}, *chat("a", "b").messages], line=7)
    with pytest.raises(BadInput, match="refuses the row on line 7: System role not supported"):
        encode_row(row, tokenizer_with("gemma"))


FIRST = distinct(1)[0][0]


@pytest.mark.parametrize(
    ("added", "violations", "warnings"),
    [
        (("another question", "yes"), set(), set()),
        (("another question",), {"data.missing_answer"}, set()),
        (("another question", " \n"), {"data.empty_answer"}, set()),
        (("", "yes"), {"data.empty_prompt"}, set()),
        ((FIRST, "yes"), {"data.duplicate"}, set()),
        ((FIRST.upper(), "Yes."), set(), {"data.near_duplicate"}),
        ((FIRST[:-1] + "x", "yes"), set(), {"data.near_duplicate"}),
        ((FIRST, "no"), {"data.conflicting_labels"}, {"data.near_duplicate"}),
        ((FIRST, sentence(random.Random(1), 30)), set(), {"data.conflicting_answers"}),
        (("write to ann@example.org", "yes"), set(), {"data.personal_data"}),
    ],
)
def test_each_finding_has_its_code_and_line(audited, added, violations, warnings):
    evidence = audited([*distinct(30), added])
    verdict = checks.data_is_sound(evidence, **LIMITS)
    assert (codes(verdict), warned(verdict)) == (violations, warnings)
    assert all("(line 31)" in found.message for found in verdict.violations + verdict.warnings)


def test_a_limit_turns_a_warning_into_a_violation(audited):
    evidence = audited([("ann@example.org", "yes"), *distinct(30), (FIRST.upper(), "yes")])
    assert "ann@" not in evidence.model_dump_json()
    evidence = evidence.model_copy(update={"files": [DataFile(name="train", rows=32, mode=0o644)]})
    found = {"data.near_duplicate", "data.personal_data", "data.permissions"}
    assert warned(checks.data_is_sound(evidence, **LIMITS)) == found
    assert (
        codes(checks.data_is_sound(evidence, **LIMITS, near_duplicates=0, personal_data=0, private_files=True)) == found
    )
    with pytest.raises(BadInput, match="share of the rows"):
        checks.data_is_sound(evidence, **LIMITS | {"truncated": 5})


@pytest.mark.parametrize(("long", "holds"), [(5, True), (6, False)])
def test_five_percent_may_be_cut(audited, long, holds):
    evidence = audited(
        [(prompt, answer * (200 if n < long else 1)) for n, (prompt, answer) in enumerate(distinct(100))], 300
    )
    assert bool(checks.data_is_sound(evidence, **LIMITS)) is holds
    assert evidence.lengths.p90 < 300 < evidence.lengths.p99 <= evidence.lengths.max


def test_near_duplicates_are_found_among_many_unrelated_rows():
    generator = random.Random(0)
    texts = [sentence(generator, 40) for _ in range(2000)]
    pairs = near_pairs(signatures(texts + [f"{text[:-5]}other" for text in texts[:200]]))
    assert pairs.tolist() == [[index, 2000 + index] for index in range(200)]


@pytest.mark.parametrize(
    ("text", "kind"),
    [
        ("ann.lee+x@mail.example.co.uk", "email"),
        ("+44 20 7946 0958", "phone"),
        ("(415) 555-0132", "phone"),
        ("415-555-0132", "phone"),
        ("+14155550132", "phone"),
        ("4111 1111 1111 1111", "card"),
        ("378282246310005", "card"),
        ("078-05-1120", "id"),
        ("GB82 WEST 1234 5698 7654 32", "id"),
        ("11010519491231002X", "id"),
        ("sk-" + "a1" * 16, "key"),
        ("AKIA" + "A" * 16, "key"),
    ],
)
def test_personal_data_is_masked(text, kind):
    assert mask(f"It is {text}. Thanks") == (f"It is [{kind.upper()}]. Thanks", {kind})


@pytest.mark.parametrize(
    "text",
    [
        "4111 1111 1111 1112",
        "2024-01-15 10:30",
        "1,234,567,890",
        "3.14159265358979",
        "order 1234567890",
        "@ann",
        "a @ b",
    ],
)
def test_other_numbers_are_left_alone(text):
    assert mask(text) == (text, set())


SHARES = {"train": 0.8, "validation": 0.1, "test": 0.1}


def split(rows, seed):
    splitter = Splitter(None, None)
    splitter.add(rows)
    return {name: [rows[at] for at in part] for name, part in splitter.deal(SHARES, seed, rows).parts.items()}


def test_splits_are_seeded_and_stratified():
    rows = [chat(prompt, "rare" if n % 10 == 0 else "usual", line=n) for n, (prompt, _) in enumerate(distinct(200))]
    first, same, other = (split(rows, seed) for seed in (0, 0, 1))
    assert first == same != other
    assert [len(part) for part in first.values()] == [160, 20, 20]
    assert [sum(row.reference == "rare" for row in part) for part in first.values()] == [16, 2, 2]


@given(st.lists(st.tuples(st.integers(0, 29), st.booleans(), st.booleans()), max_size=60), st.integers(0, 99))
def test_no_question_is_in_two_splits_and_no_row_is_lost(repeats, seed):
    pairs = distinct(30)
    chats = pairs + [
        (pairs[at][0].upper() if loud else pairs[at][0], "no", *(("and then?", "yes") * longer))
        for at, loud, longer in repeats
    ]
    rows = [chat(*texts, line=line) for line, texts in enumerate(chats)]
    parts = split(rows, seed).values()
    assert sorted(row.line for part in parts for row in part) == list(range(len(rows)))
    assert all(parts)
    assert sum(len({row.asked[0].lower() for row in part}) for part in parts) == 30
