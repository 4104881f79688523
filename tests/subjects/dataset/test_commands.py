"""`qlora data`, `split`, `health` and `replay`, run as a user runs them."""

import json
import os
import shutil
import subprocess
import sys

import pytest
from typer.testing import CliRunner

from pytest_qlora.cli import build_app
from pytest_qlora.core.errors import BadInput
from pytest_qlora.core.files import file_digest
from pytest_qlora.core.recipe.sources import RowSource
from pytest_qlora.data.reader import read_rows
from tests.data.test_reader import SHARED, lines
from tests.support import tiny
from tests.support.project import REPOSITORY

slow = pytest.mark.slow
public = pytest.mark.skipif(SHARED is None, reason="needs the public files in ../shared/data")


@pytest.fixture
def qlora(tmp_path, tiny_base):
    """Run a command outside any project, with a base that has no weights."""
    shutil.copytree(tiny_base, tmp_path / "base", ignore=shutil.ignore_patterns("*.safetensors"))

    def run(*arguments):
        command = [sys.executable, "-X", "importtime", "-m", "pytest_qlora.cli", *map(str, arguments), "--json"]
        environment = os.environ | {"PYTHONPATH": str(REPOSITORY)}
        done = subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True, text=True, check=False)
        assert "Traceback" not in done.stderr
        assert "torch.nn" not in done.stderr
        return done.returncode, json.loads(done.stdout)

    return run


def in_process(*arguments):
    result = CliRunner().invoke(build_app(), [*map(str, arguments), "--json"], catch_exceptions=False)
    return result.exit_code, json.loads(result.stdout)


def test_data_reports_a_sound_file(qlora, tmp_path):
    (tmp_path / "rows.jsonl").write_text(lines(tiny.rows("sort", 0, 20)))
    code, report = qlora("data", "rows.jsonl", "--base", "base")
    assert (code, report["rows"], report["supervised_tokens"], report["violations"]) == (0, 20, 40, [])
    assert report["files"][0]["sha256"] == file_digest(tmp_path / "rows.jsonl")


@slow
def test_data_exits_with_1_on_a_violation_and_2_on_bad_input(qlora, tmp_path):
    (tmp_path / "rows.jsonl").write_text(lines(tiny.rows("sort", 0, 20)))
    code, report = qlora("data", "rows.jsonl", "--base", "base", "--max-length", 5)
    assert (code, report["supervised_tokens"], report["violations"][0]["code"]) == (1, 0, "data.truncated")
    assert qlora("data", "rows.csv", "--base", "base") == (2, {"error": "no such file: rows.csv"})
    assert qlora("data", "rows.jsonl", "--base", "base", "--column", "promt=a")[0] == 2


@slow
@public
def test_data_finds_banking77s_test_texts_in_its_training_file(qlora):
    train, test = (SHARED / "banking77" / f"{name}.csv" for name in ("train", "test"))
    code, report = qlora("data", train, "--base", "base", "--against", test)
    texts = [
        [" ".join(r.prompt.lower().split()) for r in read_rows(str(f), SHARED, RowSource())] for f in (train, test)
    ]
    trained = set(texts[0])
    assert (code, report["overlaps"][0]["same"]["rows"]) == (1, sum(text in trained for text in texts[1]))
    assert "data.unread_columns" in [warning["code"] for warning in report["warnings"]]


@slow
@public
@pytest.mark.parametrize(
    "name",
    [
        "banking77/train.csv",
        "formats/alpaca_identity.json",
        "formats/sharegpt_toolcall_en.json",
        "formats/sharegpt_fastchat.json",
        "formats/openai_stock-train-hallucination.jsonl",
    ],
)
def test_public_files_train(bench, name):
    mapping = {"columns": {"prompt": "text", "completion": "category"}} if name.endswith("csv") else {}
    bench.recipe["data"] = {"train": str(SHARED / name)} | mapping
    bench.recipe["training"] |= {"max_length": 1024, "per_device_train_batch_size": 2}
    assert bench.health().figures["steps"] == 4
    assert mapping or bench.masks()


def test_split_masks_first_and_writes_rows_that_read_back(tmp_path):
    texts = [f"{word} wrote from {word}{n}@example.org,{n % 2},{word}" for word in tiny.WORDS for n in range(3)]
    file = tmp_path / "rows.csv"
    file.write_text("\n".join(["text,label,who", *texts]))
    file.chmod(0o600)
    command = ["split", file, "--out", tmp_path / "out", "--column", "prompt=text", "--column", "completion=label"]
    code, report = in_process(*command, "--mask", "--drop-duplicates", "--group", "who")
    assert (code, report["masked_rows"], report["dropped_duplicates"], sum(report["splits"].values())) == (
        0,
        72,
        24,
        48,
    )
    written = sorted((tmp_path / "out").iterdir())
    parts = [read_rows(part.name, part.parent, RowSource()) for part in written]
    assert sum(len({row.columns["who"] for row in part}) for part in parts) == 24
    assert all(row.prompt.endswith("[EMAIL]") and row.reference in "01" for part in parts for row in part)
    assert all("@" not in part.read_text() and part.stat().st_mode & 0o077 == 0 for part in written)
    with pytest.raises(BadInput, match="exists already"):
        in_process(*command)


def test_health_judges_a_trainers_folder(tmp_path):
    for step, loss in ((9, 1.0), (10, 0.0)):
        (tmp_path / f"checkpoint-{step}").mkdir()
        (tmp_path / f"checkpoint-{step}/trainer_state.json").write_text(
            json.dumps({"log_history": [{"step": step, "loss": loss}]})
        )
    code, report = in_process("health", tmp_path)
    assert (code, report["violations"][0]["code"]) == (1, "health.not_finite")


@slow
def test_replay_writes_the_bases_answers_and_skips_cohort_questions(project):
    fresh = tiny.rows("last", 500, 40)
    prompts = fresh + fresh[:1] + tiny.rows("copy", 300, 5) + tiny.rows("copy", 0, 3)
    project.write_rows("prompts.jsonl", [row | {"completion": "not this"} for row in prompts])
    project.save()
    code, report = in_process("replay", "replay.jsonl", "--prompts", "prompts.jsonl")
    rows = read_rows("replay.jsonl", project.root, RowSource())
    assert (code, len(rows) + sum(report["left_out"].values())) == (0, 49)
    assert len(rows) > 10
    assert all({"prompt": row.prompt, "completion": row.reference} in fresh for row in rows)

    assert in_process("replay", "mixed.jsonl", "--prompts", "prompts.jsonl", "--mix")[1]["rows"] == 600 + len(rows)
    with pytest.raises(BadInput, match="unfinished at --max-new-tokens"):
        in_process("replay", "none.jsonl", "--prompts", "prompts.jsonl", "--max-new-tokens", 1)
    assert in_process("replay", "general.jsonl", "--rows", 16)[1]["left_out"]["beyond --rows"] > 100
