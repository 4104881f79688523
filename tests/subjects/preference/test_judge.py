"""The judge contract: reading verdicts, the check, the server and the gate."""

import itertools
import socket
import time

import pytest
from pydantic import ValidationError
from typer.testing import CliRunner

from pytest_qlora import checks, faults
from pytest_qlora.cli import build_app
from pytest_qlora.core.errors import BadInput, CannotMeasure
from pytest_qlora.core.recipe import parse_recipe
from pytest_qlora.core.recipe.evaluation import JudgeTable
from pytest_qlora.engine.client import asked_wait
from pytest_qlora.lab.lab import Lab
from pytest_qlora.lab.workers import Workers
from pytest_qlora.subjects.preference.evidence import Judged, JudgedMatchup, JudgeReply
from pytest_qlora.subjects.preference.judge import ask_server, judged, read_pick
from pytest_qlora.subjects.preference.pairs import evaluation_problems
from tests.support import tiny
from tests.support.project import QUALITY

WIN, LOSS, TIE, FIRST, UNREAD = ("second", "first"), ("first", "second"), ("tie", "tie"), ("first",) * 2, (None,) * 2


@pytest.mark.parametrize(
    ("text", "pick"),
    [
        ("Verdict: A", "first"),
        ("A is vague.\n\n**Verdict:** Answer B.", "second"),
        ("The verdict is a tie.", "tie"),
        (" b\n", "second"),
        ("B.\nIt names the city.", "second"),
        ("[[A]]", "first"),
        ("[[C]]", "tie"),
        ('{"winner": "B", "why": "right"}', "second"),
        ("<think>Verdict: A\nNo.</think>\nVerdict: B", "second"),
        ("<think>Verdict: A", None),
        ("", None),
        ("A good answer is short.", None),
        ("The verdict is a hard one.", None),
        ('Reply with one line: "Verdict: A", "Verdict: B" or "Verdict: tie".', None),
        ("It ends in [[B]].\nVerdict: A", None),
    ],
)
def test_only_one_clear_verdict_is_read(text, pick):
    assert read_pick(text) == pick


def verdict_on(*parts, limit=0.6, baseline="base"):
    """Each part is (pairs, the picks with the base first and with the adapter first)."""
    shared = {"source": "c", "line": 1, "prompt": "p", "reference": None, "base_text": "b", "adapter_text": "a"}
    matchups = [
        JudgedMatchup(**shared, base_first=JudgeReply(text="", pick=one), adapter_first=JudgeReply(text="", pick=other))
        for pairs, (one, other) in parts
        for _ in range(pairs)
    ]
    return checks.judge_prefers(Judged(judge="j", matchups=matchups, baseline=baseline), win_rate_at_least=limit)


def test_ties_count_half_and_the_whole_interval_decides():
    parts = [(60, WIN), (20, TIE), (20, LOSS)]
    figures = verdict_on(*parts).figures
    assert (figures["win_rate"], figures["wins"], figures["ties"], figures["losses"]) == (0.7, 60, 20, 20)
    low, high = figures["interval"]
    statuses = [verdict_on(*parts, limit=at).status for at in (low, low + 1e-6, high, high + 1e-6)]
    assert statuses == ["held", "inconclusive", "inconclusive", "violated"]


@pytest.mark.parametrize("pairs", [2, 100])
def test_position_alone_never_wins(pairs):
    verdict = verdict_on((pairs, FIRST))
    assert (verdict.violations[0].code, verdict.warnings[0].code) == ("judge.win_rate", "judge.position_bias")
    assert (verdict.figures["win_rate"], verdict.figures["position_bias"]) == (0.5, 1)


@pytest.mark.parametrize("parts", [[(100, UNREAD)], [(50, WIN), (50, UNREAD)], [(100, ("second", None))]])
def test_unreadable_verdicts_neither_promote_nor_reject(parts):
    verdict = verdict_on(*parts)
    assert (verdict.status, verdict.doubt.code) == ("inconclusive", "judge.unreadable")


@pytest.mark.parametrize(
    ("parts", "worse"),
    [
        ([(6, LOSS)], True),
        ([(5, LOSS)], False),
        ([(20, LOSS), (80, TIE)], True),
        ([(100, TIE)], False),
        ([(100, FIRST)], False),
        ([(50, LOSS), (50, WIN)], False),
        ([(50, LOSS), (50, UNREAD)], False),
    ],
)
def test_only_losses_show_that_the_adapter_is_worse(parts, worse):
    codes = [found.code for found in verdict_on(*parts, limit=0.7).violations]
    assert codes == ["judge.win_rate"] + ["judge.worse"] * worse


def test_stored_evidence_without_a_baseline_keeps_its_codes():
    assert [found.code for found in verdict_on((100, LOSS), baseline=None).violations] == ["judge.win_rate"]


def test_no_pairs_or_a_percentage_never_hold():
    assert verdict_on().status == "inconclusive"
    with pytest.raises(BadInput, match=r"such as 0\.6"):
        verdict_on((100, WIN), limit=60)


@pytest.mark.parametrize(
    "keys",
    [
        {"url": "localhost:8000"},
        {"url": "http://me:secret@localhost/v1"},
        {"url": "http://localhost/v1", "api_key_env": "sk-123"},
        {"api_key_env": "KEY"},
        {"cohorts": ["task"], "data": "prompts.jsonl"},
    ],
)
def test_a_senseless_table_is_refused(keys):
    with pytest.raises(ValidationError):
        JudgeTable(model="m", **keys)


def test_replies_that_came_before_a_failure_are_kept(server, tmp_path, monkeypatch):
    monkeypatch.setenv("JUDGE_KEY", "s3cret")
    table = JudgeTable(model="m", url=server.url, api_key_env="JUDGE_KEY", concurrency=1)
    replies = iter([(429, {}), "one", (400, {"error": "bad key s3cret"}), "two", "three"])
    server.reply = lambda request: next(replies)
    with pytest.raises(CannotMeasure, match=r"HTTP 400.*bad key \[key\]"):
        ask_server(Workers(tmp_path), table, ["1", "2", "3"])
    assert ask_server(Workers(tmp_path), table, ["1", "2", "3", "1"]) == ["one", "two", "three", "one"]
    assert {request[:2] for request in server.requests} == {("/v1/chat/completions", "Bearer s3cret")}

    server.reply = lambda request: "fresh"
    assert ask_server(Workers(tmp_path, fresh_since=time.time() + 1), table, ["1"]) == ["fresh"]
    assert ask_server(Workers(tmp_path), table.model_copy(update={"model": "other"}), ["2"]) == ["fresh"]


def test_azures_url_keeps_its_version_and_gets_the_key_in_its_own_header(server, tmp_path, monkeypatch):
    monkeypatch.setenv("JUDGE_KEY", "s3cret")
    path, server.reply = "/v1/deployments/j/chat/completions?api-version=2024-10-21", lambda request: "one"
    table = JudgeTable(model="m", url=server.url.removesuffix("/v1") + path, api_key_env="JUDGE_KEY")
    assert ask_server(Workers(tmp_path), table, ["1"]) == ["one"]
    assert (server.requests[0][0], server.headers["api-key"]) == (path, "s3cret")
    with pytest.raises(ValidationError, match="goes into receipts"):
        JudgeTable(model="m", url=f"{server.url}?api-version=1&key=s3cret")


@pytest.mark.parametrize(
    ("headers", "seconds"),
    [
        ({"retry-after": "0.25"}, 0.25),
        ({"retry-after": "2", "retry-after-ms": "1500"}, 1.5),
        ({"retry-after": "Wed, 21 Oct 2015 07:28:00 GMT"}, 0),
        ({"retry-after": "-1"}, 0),
        *(({"retry-after": odd}, None) for odd in ("nan", "inf", "soon", "")),
    ],
)
def test_a_busy_server_is_waited_for_as_it_asks(headers, seconds):
    assert asked_wait(headers) == seconds


def test_openais_own_variables_reach_no_other_server(server, tmp_path, monkeypatch):
    for name in ("OPENAI_API_KEY", "OPENAI_ADMIN_KEY", "OPENAI_ORG_ID", "OPENAI_PROJECT_ID"):
        monkeypatch.setenv(name, "private")
    monkeypatch.setenv("OPENAI_CUSTOM_HEADERS", "X-Team: private")
    server.reply = lambda request: "one"
    assert ask_server(Workers(tmp_path), JudgeTable(model="m", url=server.url), ["1"]) == ["one"]
    assert "private" not in str(server.headers)
    assert "Authorization" not in server.headers


def test_a_proxy_does_not_get_what_is_meant_for_loopback(server, tmp_path, monkeypatch):
    for name in ("http_proxy", "HTTP_PROXY"):
        monkeypatch.setenv(name, server.url.removesuffix("/v1"))
    for name in ("no_proxy", "NO_PROXY"):
        monkeypatch.delenv(name, raising=False)
    server.reply = lambda request: (400, "use max_completion_tokens") if "max_tokens" in request else None
    assert ask_server(Workers(tmp_path), JudgeTable(model="m", url=server.url), ["1"]) == [""]
    assert [path for path, _, _ in server.requests] == ["/v1/chat/completions"] * 2  # A proxy is sent the whole URL.


@pytest.mark.parametrize(("reply", "words"), [((200, "<html>"), "other than a chat"), ((503, {}), "HTTP 503")])
def test_a_broken_server_cannot_measure(server, tmp_path, reply, words):
    server.reply = lambda request: reply
    with pytest.raises(CannotMeasure, match=words):
        ask_server(Workers(tmp_path), JudgeTable(model="m", url=server.url), ["1"])


def test_a_fair_judge_promotes_and_is_asked_once(project, server):
    project.use(*QUALITY, "judge")
    project.recipe["judge"] = {"url": server.url, "model": "fair"}
    outcome = project.gate()
    assert outcome.decision == "PROMOTE", outcome.text
    assert outcome.statuses("judge", "BaseAgainstItself") == outcome.statuses("judge", "JudgePicksFirst") == ["caught"]
    assert outcome.statuses("judge", "DivergedTune") == ["caught"]
    assert len(server.requests) == 2 * 2 * 64  # Both orders, for the candidate and for DivergedTune.
    assert (project.gate().decision, len(server.requests)) == ("PROMOTE", 2 * 2 * 64)
    assert CliRunner().invoke(build_app(), ["verify", "qlora-out/receipt.json"]).exit_code == 0


@pytest.mark.hand_made
@pytest.mark.parametrize(
    ("replies", "of_the_candidate"),
    [(["B", "A"], "held"), (["A"], "violated"), (["tie"], "violated"), ([""], "inconclusive")],
    ids=["always the adapter", "always the first", "always a tie", "no verdict"],
)
def test_a_diverged_tune_escapes_where_the_judge_is_not_asked(project, server, monkeypatch, replies, of_the_candidate):
    def unasked(workers, table, questions):  # Each pair comes with the base first, and then with the adapter first.
        return list(itertools.islice(itertools.cycle(replies), len(questions)))

    monkeypatch.setattr("pytest_qlora.subjects.preference.judge.ask_server", unasked)
    project.use("judge")
    project.recipe["judge"] = {"url": server.url, "model": "fair"}
    outcome = project.run()
    assert outcome.statuses("judge") == [of_the_candidate], outcome.text
    assert outcome.statuses("judge", "DivergedTune") == ["escaped"]


@pytest.mark.thorough
def test_a_judge_that_is_mute_biased_or_asked_too_little_decides_nothing(project, server):
    def verdict(model, **table):
        project.recipe["judge"] = {"url": server.url, "model": model} | table
        return checks.judge_prefers(judged(project.lab()), win_rate_at_least=0.6)

    assert verdict("fair", rows=3).doubt.code == "judge.inconclusive"
    server.reply = lambda request: "Hmm."
    assert verdict("mute").doubt.code == "judge.unreadable"
    server.reply = lambda request: "A"
    assert [found.code for found in verdict("biased").warnings] == ["judge.position_bias"]


@pytest.mark.slow
def test_a_judge_that_fails_does_not_promote(project, server):
    project.use(*QUALITY, "judge")
    for model, reply, decision in [("biased", "A", "REJECT"), ("mute", "Hmm.", "HOLD")]:
        server.reply = lambda request, reply=reply: reply
        project.recipe["judge"] = {"url": server.url, "model": model}
        assert project.gate().decision == decision
    with socket.socket() as deaf:  # Ours, and not listening.
        deaf.bind(("127.0.0.1", 0))
        project.recipe["judge"]["url"] = f"http://127.0.0.1:{deaf.getsockname()[1]}/v1"
        outcome = project.gate()
    assert (outcome.decision, outcome.statuses("judge")) == ("HOLD", ["skipped"])
    assert "cannot be reached" in outcome.reasons


@pytest.mark.slow
def test_a_local_judge_reads_held_out_independent_rows_of_its_own_file(project, tiny_base):
    rows = [row | {"group": group} for row, group in zip(tiny.rows("sort", 400, 12), itertools.cycle("abc"))]
    project.write_rows("open.jsonl", rows + tiny.rows("sort", 0, 20))
    project.recipe["judge"] = {"model": str(tiny_base), "data": "open.jsonl", "max_new_tokens": 3, "max_tokens": 2}
    lab = project.lab()
    found = judged(lab)
    assert (len(found.matchups), found.judge_fingerprint) == (3, lab.base.weights_fingerprint)
    assert checks.judge_prefers(found, win_rate_at_least=0.6).doubt.code == "judge.unreadable"  # It knows no "A".
    planted = judged(lab, faults.DivergedTune())
    assert [m.base_text for m in planted.matchups] == [m.adapter_text for m in found.matchups]
    assert all(m.base_first and m.adapter_first for m in planted.matchups)


def test_missing_prompts_are_found_without_a_model(tmp_path):
    (tmp_path / "t.jsonl").write_text('{"prompt": "p", "completion": "c"}\n')
    tables = {"base": {"model": "m"}, "cohorts": {"task": {"data": "t.jsonl"}}, "review": {"data": "gone.jsonl"}}
    recipe = parse_recipe(tables | {"judge": {"model": "m", "cohorts": ["tsak"]}}, tmp_path / "qlora.toml")
    assert evaluation_problems(Lab(recipe)) == [
        'judge: qlora.toml has no cohort "tsak"; did you mean "task"?',
        "review: no such file: gone.jsonl",
    ]
