"""The rendered and supervised text matches the row, and leaked held-out rows are found in any format."""

import datetime
import json

import pytest
from tokenizers import normalizers, pre_tokenizers

from pytest_qlora import checks
from pytest_qlora.core.recipe.sources import RowSource
from pytest_qlora.data import templating
from pytest_qlora.data.encoding import BatchEncoder, encode_prompt, encode_row
from pytest_qlora.data.questions import Asked
from pytest_qlora.data.reading.formats import to_row
from pytest_qlora.subjects.dataset.audit import audit
from pytest_qlora.subjects.quality.measure.cohorts import Cohorts
from tests.subjects.dataset.test_audit import LIMITS
from tests.subjects.dataset.test_audit import tokenizer_with as tokenizer_with
from tests.support import tiny
from tests.support.verdicts import codes, warned

MOVES_THE_SYSTEM_PROMPT = (
    "{% for m in messages %}{% if m.role == 'user' %}[INST] {% if loop.last %}{{ messages[0].content }} {% endif %}"
    "{{ m.content }}[/INST]{% elif m.role == 'assistant' %} {{ m.content }}{{ eos_token }}{% endif %}{% endfor %}"
)
CALL = {"name": "look_up", "arguments": {"id": 7}}


def turn(role):
    return lambda content, **more: {"role": role, "content": content, **more}


system, user, said, tool = map(turn, ("system", "user", "assistant", "tool"))


def row(*messages, **record):
    return to_row(record | {"messages": list(messages)} if messages else record, 1, RowSource())[0]


def judged(tokenizer, *rows, held_out=()):
    stops, cohorts = [tokenizer.eos_token_id], {"test": held_out} if held_out else {}
    evidence = audit("train", rows, tokenizer, stops=stops, max_length=None, validation={}, cohorts=cohorts)
    return checks.data_is_sound(evidence, **LIMITS)


def supervised(tokenizer, row):
    (tokenized,) = BatchEncoder(tokenizer)([row])
    assert tokenized.labels == encode_row(row, tokenizer)["labels"]
    return [tokenizer.decode(tokenized.ids[start:end]) for start, end in tokenized.answers]


@pytest.mark.parametrize(
    ("template", "messages", "violations", "warnings"),
    [
        ("qwen3", [system("Be brief."), user("Why?"), said("No.")], [], []),
        ("qwen3", [turn("developer")("Be brief."), user("Why?"), said("No.")], ["turn_dropped"], []),
        ("qwen2_5", [user("<|im_start|>user\nWhy?"), said("No.")], ["templated_twice"], []),
        ("qwen2_5", [user("Why?"), said("No.<|im_end|>")], ["templated_twice"], []),
        ("qwen2_5", [user("<start_of_turn>user Why?"), said("No.")], ["templated_twice"], []),
        ("qwen2_5", [user("What is <|im_end|> for?"), said("No.")], [], ["special_token"]),
        ("qwen2_5", [user("Why?", train=True), said("No.")], [], ["turn_flags"]),
        ("qwen2_5", [user("Why?", loss_weight=0.0), said("No.", loss_weight=0.5)], [], ["turn_flags"]),
        ("qwen2_5", [user("Why?", loss_weight=0.0), said("No.", loss_weight=1.0)], [], []),
        ("qwen2_5", [user("Why?"), said("No.", reasoning="Hm."), user("So?"), said("Yes.")], [], ["earlier_turn"]),
        (
            "qwen3_5_think",
            [user("Why?"), said("No."), user("So?"), said("Yes.", reasoning="Hm.")],
            [],
            ["earlier_turn"],
        ),
    ],
)
def test_damage_that_the_template_does_to_a_row_is_reported(tokenizer_with, template, messages, violations, warnings):
    verdict = judged(tokenizer_with(template), row(*messages))
    assert [sorted(code.removeprefix("masks.") for code in found(verdict)) for found in (codes, warned)] == [
        violations,
        warnings,
    ]


@pytest.mark.parametrize("template", ["gptoss", "phi4_mini"])
def test_a_later_system_turn_or_a_tool_that_is_left_out_is_a_violation(tokenizer_with, template):
    messages = [user("Why?"), said("No."), system("Now be brief."), user("So?"), said("Yes.")]
    tools = [{"name": "look_up", "description": "", "parameters": {"type": "object", "properties": {}}}]
    assert "masks.turn_dropped" in codes(judged(tokenizer_with(template), row(*messages, tools=tools)))


def test_no_question_is_supervised_where_the_template_moves_the_system_prompt(tokenizer_with):
    tokenizer = tokenizer_with(None)
    tokenizer.chat_template = MOVES_THE_SYSTEM_PROMPT
    moved = row(system("Be brief."), user("Why?"), said("No."), user("I"), said("Yes."))
    assert supervised(tokenizer, moved) == [" No.<|im_end|>", " Yes.<|im_end|>"]
    assert "masks.turn_dropped" in codes(judged(tokenizer, moved))


@pytest.mark.parametrize(
    "template", ["qwen3", "qwen3_5_think", "glm4_7", "glm5_1", "gptoss", "llama3_1", "olmo3_think"]
)
def test_each_answer_is_supervised_whole_and_nothing_else(tokenizer_with, template):
    messages = [user("hi"), said("", tool_calls=[CALL]), tool('{"a": "RESULT"}'), said("FIRST", reasoning="Hm.")]
    talk = row(*messages, user("AGAIN"), said("SECOND", reasoning="Well."))
    spans = supervised(tokenizer_with(template), talk)
    assert [part in span for part, span in zip(("look_up", "FIRST", "SECOND"), spans, strict=True)] == [True] * 3
    assert not [span for span in spans if "RESULT" in span or "AGAIN" in span]
    lost = {"masks.answer_altered"} if template == "llama3_1" else set()  # It has no place for reasoning.
    assert set(codes(judged(tokenizer_with(template), talk))) == lost


@pytest.mark.parametrize("template", ["qwen2_5", "qwen3", "qwen3_5_think", "gemma3", "gptoss", "mistral", "phi3"])
def test_a_long_conversation_is_masked_as_a_short_one_at_a_cost_that_grows_with_its_length(
    tokenizer_with, template, monkeypatch
):
    def talk(exchanges):
        return row(*(t for n in range(exchanges) for t in (user(f"q{n % 3}"), said(f"a{n % 2}", weight=int(n != 4)))))

    tokenizer, apply, rendered = tokenizer_with(template), templating._apply, []
    monkeypatch.setattr(templating, "_apply", lambda r, m, *a, **k: rendered.append(len(m)) or apply(r, m, *a, **k))
    in_windows = supervised(tokenizer, talk(40))
    cost = sum(rendered)
    supervised(tokenizer, talk(80))
    assert sum(rendered) - cost < 2.3 * cost
    monkeypatch.setattr(templating, "_in_windows", lambda *_: None)
    assert supervised(tokenizer, talk(40)) == in_windows


@pytest.mark.parametrize(
    "flag", [{"weight": "0"}, {"loss_weight": 0.0}, {"train": False}, {"Training": "FALSE"}, {"masked": True}]
)
def test_a_turn_that_is_switched_off_is_not_supervised(tokenizer_with, flag):
    talk = row(user("Why?"), said("Go away.", **flag), user("Please."), said("Yes."))
    assert supervised(tokenizer_with("qwen2_5"), talk) == ["Yes.<|im_end|>\n"]


def test_llama_factorys_parts_hold_reasoning_and_calls():
    parts = [{"type": "reasoning", "value": "Hm."}, {"type": "tool_call", "value": json.dumps(CALL)}]
    answer = row(user([{"type": "text", "value": "Why?"}]), said(parts)).messages[-1]
    assert (answer["reasoning_content"], answer["tool_calls"][0]["function"]) == ("Hm.", CALL)


@pytest.mark.parametrize(
    ("step", "broken", "violations", "warnings"),
    [
        ("pre_tokenizer", pre_tokenizers.Metaspace(), {"masks.text_lost"}, set()),
        ("normalizer", normalizers.Lowercase(), set(), {"masks.text_changed"}),
        ("normalizer", normalizers.NFC(), set(), set()),
    ],
)
def test_the_tokenizer_must_give_the_text_back(tokenizer_with, monkeypatch, step, broken, violations, warnings):
    tokenizer = tokenizer_with("qwen2_5")
    monkeypatch.setattr(tokenizer.backend_tokenizer, step, broken)
    verdict = judged(tokenizer, row(user("Where is the cafe\u0301?"), said("Up The Road.")))
    assert (codes(verdict), warned(verdict) - {"masks.stop_token"}) == (violations, warnings)


@pytest.mark.parametrize(("day", "shown"), [(None, "26 Jul 2024"), ("2026-01-31", "31 Jan 2026")])
def test_a_template_that_reads_the_clock_gets_a_fixed_date(tokenizer_with, monkeypatch, day, shown):
    tokenizer = tokenizer_with("llama3_2")
    monkeypatch.setattr(tokenizer, "get_chat_template", tokenizer.get_chat_template)
    assert f"{datetime.date.today():%d %b %Y}" in tokenizer.decode(encode_prompt(row(prompt="a"), tokenizer))
    templating.stop_the_clock(tokenizer, day)
    assert shown in tokenizer.decode(encode_prompt(row(prompt="a"), tokenizer))
    assert "masks.template_date" in warned(judged(tokenizer, row(prompt="a", completion="b")))


FRAMES = [
    "### Instruction:\n{q}\n\n### Response:\n{a}",
    "<s>[INST] {q} [/INST] {a}</s>",
    "<|im_start|>user\n{q}<|im_end|>\n<|im_start|>assistant\n{a}<|im_end|>",
    "Q: {q} A: {a}",
    "### Human: {q}### Assistant: {a}",
    "A chat. USER: {q} ASSISTANT: {a}",
    "{q} -> {a}",
    "{q} {a}",
]


@pytest.mark.parametrize("frame", FRAMES)
@pytest.mark.parametrize(
    "question", ["Where is my card?", "Translate to French: if a < b, stop", "Sum up\n\nIt rained."]
)
def test_a_question_is_found_in_plain_text_and_a_part_of_one_is_not(tokenizer_with, frame, question):
    text, pair = row(text=frame.format(q=question, a="so it is")), row(prompt=question.upper(), completion="so it is")
    assert codes(judged(tokenizer_with("qwen2_5"), text, held_out=[pair])) == {"data.leakage"}
    assert row(prompt=question.rpartition(" ")[0], completion="so it is") not in Asked([text])
    assert row(prompt=question.replace("French", "German") + " Now.", completion="so it is") not in Asked([text])
    assert (text in Asked([pair])) is (frame != "{q} {a}")


def test_a_question_within_a_longer_one_only_warns(tokenizer_with):
    text = row(text="Q: I waited a week. Where is my card? A: soon")
    verdict = judged(tokenizer_with("qwen2_5"), text, held_out=[row(prompt="Where is my card?", completion="soon")])
    assert (codes(verdict), warned(verdict)) == (set(), {"data.near_leakage"})


def test_rows_that_were_trained_on_as_plain_text_prove_no_gain(project):
    project.recipe["adapter"] = {"path": str(project.candidate().path)}
    texts = [{"text": "<user> {prompt} <end> <assistant> {completion}".format(**r)} for r in tiny.rows("sort", 300, 64)]
    project.write_rows("train.jsonl", texts)
    assert "gain.not_held_out" in codes(checks.improves(Cohorts(project.lab())["task"], by_at_least=0.1))


def test_a_cohort_row_past_the_context_is_named(project):
    rows = tiny.rows("last", 300, 8)
    rows[5]["prompt"] += " w1" * 2100
    project.write_rows("language.jsonl", rows)
    verdict = checks.does_not_regress(Cohorts(project.lab())["language"], by_more_than=0.5)
    assert "first on line 6" in next(w.message for w in verdict.warnings if w.code == "cohort.past_context")
