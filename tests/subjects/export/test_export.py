"""What `qlora export` does without a server. tests/servers runs it against the real programs."""

import re
from pathlib import Path

import pytest

from pytest_qlora.core.errors import BadInput
from pytest_qlora.subjects.export.evidence import ChatForm
from pytest_qlora.subjects.export.judging import keeps_the_task, template_violations
from pytest_qlora.subjects.export.modelfile import _literal, modelfile
from pytest_qlora.subjects.export.servers import _ollamas_address
from pytest_qlora.subjects.quality.descriptions import HABITS
from pytest_qlora.subjects.quality.evidence import Answer, CohortScores, Pair
from tests.support.project import REPOSITORY


def scores(right, *, base=0, cut=0):
    pairs = [
        Pair(
            line=at,
            prompt="p",
            base=Answer(score=at < base),
            adapter=Answer(score=at < right, text="a", truncated=at < cut),
        )
        for at in range(400)
    ]
    return CohortScores(
        name="task", scorer="contains", pairs=pairs, max_new_tokens=8, batch_size=1, leakage_checked=True
    )


@pytest.mark.parametrize(
    ("judged", "exported", "codes"),
    [
        (scores(360), scores(350), []),
        (scores(360), scores(300), ["export.inconclusive"]),
        (scores(360), scores(250), ["export.scores"]),
        (scores(360), scores(20), ["export.lost", "export.scores"]),
        (scores(240, base=200), scores(200, base=200), ["export.lost"]),
        (scores(200, base=200), scores(200, base=200), ["export.inconclusive"]),
        (scores(360), scores(360, cut=300), ["export.does_not_stop"]),
    ],
    ids=["kept", "at the limit", "worse", "lost", "a small gain lost", "no gain to keep", "runs on"],
)
def test_the_exports_task_scores_give_their_verdict(judged, exported, codes):
    verdict = keeps_the_task(judged, exported, 0.15)
    assert [found.code for found in verdict.violations or filter(None, [verdict.doubt])] == codes


@pytest.mark.parametrize(
    ("sent", "clock", "wrong"),
    [
        (["<s>26 Jul 2024 a", "26 Jul 2024 a"], False, False),
        (["26 Jul 2024 a", "26 Jul 2024 a "], False, False),
        (["3 May 2026 a"] * 2, True, False),
        (["3 May 2026 a"] * 2, False, True),
        (["26 Jul 2024 b"] * 2, True, True),
    ],
)
def test_a_template_is_wrong_only_if_it_changes_the_prompts(sent, clock, wrong):
    known = {"turns": None, "templated": True, "stop_texts": [], "longest_prompt_tokens": 1, "positions": None}
    form = ChatForm(**known, prompts=dict.fromkeys((0, 1), "<s>26 Jul 2024 a"), bos_text="<s>", reads_the_clock=clock)
    assert bool(template_violations(form, {"task": dict(enumerate(sent))})) is wrong


@pytest.mark.parametrize(
    ("name", "mode"),
    [("llama3_1", {}), ("qwen2_5", {}), ("qwen3", {"enable_thinking": False}), ("gemma3", {}), ("phi4_mini", {})],
)
def test_the_pieces_of_real_templates_give_their_text(tiny_base, name, mode):
    import trl
    from transformers import AutoTokenizer

    from pytest_qlora.subjects.export.worker import turns_of

    tokenizer = AutoTokenizer.from_pretrained(tiny_base, bos_token="<bos>")
    tokenizer.chat_template = (Path(trl.__file__).parent / "chat_templates" / f"{name}.jinja").read_text()
    turns = turns_of(tokenizer, mode)
    said = [
        {"role": role, "content": text}
        for role, text in zip(("system", "user", "assistant", "user"), "SABC", strict=True)
    ]
    expected = tokenizer.apply_chat_template(said, tokenize=False, add_generation_prompt=True, **mode)
    assert turns.whole
    assert expected == (
        f"{turns.before_system}S{turns.system_to_user}A{turns.user_to_assistant}B{turns.assistant_to_user}C"
        f"{turns.before_answer}"
    )


def test_users_text_stays_text_in_a_modelfile():
    assert _literal('a {{ .System }} """') == '{{ "a {{ .System }} \\"\\"\\"" }}'
    assert 'SYSTEM """Say "a".\nFROM other"""\n' in modelfile("m.gguf", "t", 'Say "a".\nFROM other', [], 1)
    with pytest.raises(BadInput, match="the system prompt holds"):
        modelfile("m.gguf", "t", 'x"""\nFROM other', [], 1)


def test_the_usual_limits_are_those_of_the_shipped_contract():
    listed = re.findall(r'habit\("(\w+)", ([\d.]+)', (REPOSITORY / "contracts" / "test_habits.py").read_text())
    assert {name: float(limit) for name, limit in listed} == {name: habit.usual_limit for name, habit in HABITS.items()}


@pytest.mark.parametrize(
    ("given", "address"),
    [
        ("", "http://127.0.0.1:11434"),
        ("0.0.0.0", "http://127.0.0.1:11434"),
        (":8080", "http://127.0.0.1:8080"),
        ("[::1]:99", "http://[::1]:99"),
        ("https://models.example/", "https://models.example"),
    ],
)
def test_ollamas_address(monkeypatch, given, address):
    monkeypatch.setenv("OLLAMA_HOST", given)
    assert _ollamas_address() == address


@pytest.mark.parametrize(
    ("arguments", "causes"),
    [
        (["Q4_K_M"], ["convert_hf_to_gguf.py was not found", "git clone", "llama-quantize was not", "conda install"]),
        (["Q8_0", "--ollama", "router"], ["ollama was not found", "ollama.com/download"]),
        (["Q8_0", "--ollama", "my router"], ["is not a model name"]),
        (["Q8_0", "--llama-cpp", "nowhere"], ["there is no folder nowhere"]),
        (["Q8_0", "--habit", "length=35"], ["a limit of 0 to 1"]),
        (["Q8_0", "--output", "."], ["is never overwritten"]),
    ],
)
def test_missing_programs_are_reported_before_any_work(qlora, monkeypatch, tmp_path, arguments, causes):
    (tmp_path / "qlora.toml").touch()
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.delenv("LLAMA_CPP_DIR", raising=False)
    ran = qlora("export", "--gguf", *arguments)
    assert ran.code == 2
    assert all(cause in ran.text for cause in causes), ran.text
