"""Faults of a training file as a whole, named by `qlora data`."""

import json
import shutil

import pytest

from tests.data.test_reader import lines
from tests.support import tiny
from tests.support.adapters import edit_json

ROWS = tiny.rows("sort", 0, 20)


@pytest.fixture
def audit(qlora, tiny_base, tmp_path):
    base = shutil.copytree(tiny_base, tmp_path / "base")
    edit_json(base / "config.json", max_position_embeddings=512)

    def run(name, text, *options):
        (tmp_path / name).write_text(text)
        (tmp_path / name).chmod(0o644)
        return qlora("data", tmp_path / name, "--base", base, *options, "--json")

    return run


def test_a_long_row_and_plain_text_among_conversations_warn(audit):
    ran = audit("rows.jsonl", lines([*ROWS, {"prompt": "w1 " * 1100, "completion": "low"}, {"text": "w2 w3"}]))
    assert (ran.code, ran.warned) == (0, {"data.long", "data.past_context", "data.mixed_formats"})


def test_a_repeated_header_and_a_column_that_is_not_read_warn(audit):
    header, rows = "prompt,context,completion\n", [f"{row['prompt']},w7,{row['completion']}\n" for row in ROWS]
    ran = audit("rows.csv", "".join([header, *rows[:10], header, *rows[10:]]))
    assert (ran.code, ran.warned) == (0, {"data.skipped_lines", "data.unread_columns"})


def test_limits_make_violations_of_near_copies_personal_data_and_open_files(audit, tmp_path):
    question = " ".join(tiny.WORDS)
    rows = [{"prompt": prompt, "completion": "low"} for prompt in (question, f"{question} w1", "ann@example.org")]
    (tmp_path / "test.jsonl").write_text(json.dumps({"prompt": f"{question} w2", "completion": "low"}))
    limits = ("--near-duplicates", 0, "--personal-data", 0, "--private-files")
    ran = audit("rows.jsonl", lines(ROWS + rows), "--against", tmp_path / "test.jsonl", *limits)
    assert ran.codes == {"data.near_duplicate", "data.near_leakage", "data.personal_data", "data.permissions"}
