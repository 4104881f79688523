"""Bad input and a failing disk give a message with the cause and the path, and never a traceback."""

import gzip
import os
import resource
import subprocess
import sys
import xml.dom.minidom
from pathlib import Path

import pytest

from pytest_qlora.core.units import GiB

QLORA = [sys.executable, "-m", "pytest_qlora.cli"]
READS = {
    "receipt.json": "verify receipt.json",
    "qlora.toml": "add judge",
    "trainer_state.json": "health .",
    "config.yaml": "init new --from config.yaml",
    "a.key": "sign --key a.key",
    "history.json": "history --releases .",
    "config.json": "data rows.jsonl --base .",
    "adapter_config.json": "init new --adapter .",
    "rows.jsonl": "split rows.jsonl --out new",
}
NESTED = {"qlora.toml": "a = {}", "config.yaml": "base_model: {}"}


@pytest.fixture
def here(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("rows.jsonl").write_text('{"prompt": "a", "completion": "b"}\n')
    Path("adapter_model.safetensors").write_bytes(b"\2" + bytes(7) + b"{}")


@pytest.mark.usefixtures("here")
@pytest.mark.parametrize("name", READS)
def test_a_file_past_its_limit_is_refused_unread(qlora, name):
    with open(name, "wb") as file:
        file.truncate(100 * GiB)
    ran = qlora(*READS[name].split())
    assert (ran.code, name in ran.text, "larger than the limit" in ran.text) == (2, True, True)


@pytest.mark.usefixtures("here")
@pytest.mark.parametrize("depth", [300, 100_000])
@pytest.mark.parametrize("name", sorted(READS.keys() - {"a.key"}))
def test_deep_nesting_is_refused(qlora, name, depth):
    Path(name).write_text(NESTED.get(name, '{{"a": {}}}').format("[" * depth + "]" * depth))
    ran = qlora(*READS[name].split())
    assert (ran.code, name in ran.text, "unexpected" in ran.text) == (2, True, False)


@pytest.mark.usefixtures("here")
def test_yaml_aliases_cannot_stand_for_endless_lists(qlora):
    lists = [f"k{n}: &k{n} [{', '.join([f'*k{n - 1}' if n else '1'] * 200)}]" for n in range(5)]
    Path("config.yaml").write_text("\n".join([*lists, "base_model: a", "adapter: lora", "peft_layers_pattern: *k4"]))
    assert "peft_layers_pattern should be" in qlora("init", "--from", "config.yaml").text


@pytest.mark.usefixtures("here")
@pytest.mark.parametrize("head", [b'{"text": "a"}', b"prompt,completion"])
def test_a_packed_file_of_endless_blanks_is_refused(qlora, head):
    Path("rows.gz").write_bytes(gzip.compress(head) + gzip.compress(b"\n" * 2**24) * 600)
    assert "nothing but blank lines" in qlora("split", "rows.gz", "--out", "new").text


def test_a_crash_exits_with_2_and_says_where(qlora, monkeypatch):
    monkeypatch.setattr("pytest_qlora.gate.reading.read_document", lambda path: {}[path])
    ran = qlora("verify", "--json")
    assert (ran.code, ran.json["error"].startswith("unexpected KeyError (test_boundary.py:")) == (2, True)


def test_output_that_cannot_be_written_is_not_a_violation():
    reading, writing = os.pipe()
    os.close(reading)
    with open("/dev/full", "wb") as full, open(writing, "wb") as broken:
        for stream, cause in ((full, "No space left on device\n"), (broken, "Broken pipe\n")):
            done = subprocess.run([*QLORA, "schema"], stdout=stream, stderr=subprocess.PIPE, text=True)
            assert (done.returncode, done.stderr) == (2, cause)


def test_a_cache_that_cannot_be_written_is_named(project, qlora, monkeypatch):
    monkeypatch.setenv("QLORA_CACHE_DIR", str(project.root / "train.jsonl" / "cache"))
    gate, merge = project.gate(), qlora("merge")
    assert (gate.code, merge.code) == (4, 2)
    for text in (gate.text, merge.text):
        assert "Not a directory: " in text
        assert "train.jsonl/cache" in text


@pytest.mark.thorough
def test_a_gate_on_a_full_disk_shows_no_traceback(project, monkeypatch):
    monkeypatch.delenv("COVERAGE_PROCESS_CONFIG", raising=False)  # coverage itself would print one.
    project.save()
    done = subprocess.run(
        [sys.executable, "-B", "-m", "pytest", "contracts", "--qlora-gate", "--capture=sys"],
        env=os.environ | {"QLORA_CACHE_DIR": "cache"},
        capture_output=True,
        text=True,
        preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (0, 0)),
    )
    assert (done.returncode, "Traceback" in done.stdout + done.stderr) == (4, False)
    assert "File too large: " in done.stderr


def test_contract_files_read_the_recipe_as_the_plugin_does(project):
    recipe = project.save()
    recipe.write_bytes(recipe.read_text().encode("utf-16"))
    assert project.pytester.runpytest_inprocess("contracts", "--qlora-gate").ret == 0
    recipe.write_text("[base")
    text = project.pytester.runpytest_inprocess("contracts/test_regression.py").stdout.str()
    assert ("not valid TOML" in text, "reading.py" in text) == (True, False)


def test_a_control_character_in_a_name_leaves_junit_xml_whole(project):
    project.recipe["cohorts"]["\x1b[31m\uffff"] = project.recipe["cohorts"].pop("safety")
    project.gate("--junitxml=junit.xml", "-k", "candidate")
    names = [node.getAttribute("name") for node in xml.dom.minidom.parse("junit.xml").getElementsByTagName("property")]
    assert r"qlora.cohort.\x1b[31m\uffff.base" in names
